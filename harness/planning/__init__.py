"""Turns a spec and its environment into a checked `Plan`, before anything is started."""
