"""Sampling from games that step together into arrays, with no Python for each agent or game."""
