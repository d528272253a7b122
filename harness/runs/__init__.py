"""Runs: checking them, driving them through Tune, saving them, and resuming them."""
