"""PPO on RLlib's learner, fed by an env runner that keeps trajectories in arrays."""

from envs.meltingpot.jit import load_engine_early

# Every process that trains comes through here before it imports torch.
load_engine_early()
