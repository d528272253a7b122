"""PPO on RLlib's learner, fed by an env runner that keeps trajectories in arrays."""
