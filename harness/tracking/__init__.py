"""Weights & Biases. Its client runs in a process of its own, which reads the run's folder."""
