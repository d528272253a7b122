"""Reward models: networks on the learner that add to the reward that a policy learns from."""
