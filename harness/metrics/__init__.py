"""A run's counters and statistics, and what follows from them: stopping, lessons and ratings."""
