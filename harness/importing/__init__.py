"""Reads what `mlagents-learn` has trained. Its files are never changed, and never run as code."""
