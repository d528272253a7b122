"""Compiled forward and backward passes for plain networks, on NumPy arrays.

They follow `harness.policy.network` and `harness.algorithms.ppo`, and tests hold them equal to
torch's autograd. For a small network, torch spends a third of its time outside the matrix products.
"""
