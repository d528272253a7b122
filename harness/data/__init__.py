"""The records that pass between processes: plans, trajectories, requests and results."""
