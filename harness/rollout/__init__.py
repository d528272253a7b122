"""Plays games with given policies and records trajectories. It does not import Ray."""
