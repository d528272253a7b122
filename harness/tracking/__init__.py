"""Tracking in Weights & Biases. Its client runs in a separate process, which reads run folders."""
