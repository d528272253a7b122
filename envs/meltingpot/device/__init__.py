"""The compiled engine on a GPU: games that step, draw and restart without the host.

`games` has the batch, `worlds` its memory, and `episodes` what a seed decides. `self_check` holds a
card to the CPU engine before it is used.
"""
