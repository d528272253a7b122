"""The checks that run before training, with one module for each subject.

A check yields sentences. A problem is worded by `Phase.problem`, which adds where the key was set,
and makes the run be refused. A warning is only shown. `planner` calls them all.
"""
