"""Drives a command's attempts to their ends, as Tune trials or in this process."""
