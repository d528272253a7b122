"""Writes an attempt's results to its run folder."""
