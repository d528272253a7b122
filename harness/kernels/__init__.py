"""Compiled forward and backward passes for plain networks, on a CPU.

They follow `harness.policy.network`, and tests hold them equal to torch's autograd. `passes` makes
them part of a network, so that they serve any loss, and `forward` acts with them.
"""
