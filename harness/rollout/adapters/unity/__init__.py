"""Plays Unity ML-Agents games, whose agents and spaces are known only once they run."""
