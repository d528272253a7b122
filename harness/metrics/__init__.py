"""What a run has achieved so far, and what follows from that: stopping and lessons."""
