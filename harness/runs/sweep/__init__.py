"""Sweeps: many runs in one folder, trained side by side.

A trial is one combination of settings, and has a run for each seed. `seeds` without `sweep` is a
sweep of one trial that changes nothing. A suite has a trial for each of its `substrates`, and no
winner.
"""
