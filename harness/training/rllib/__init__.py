"""The RLlib classes that host the training loop, the runners and the learners."""
