"""Refuses settings with which a game would crash, now or in the middle of an episode.

Both engines come after these checks, so they refuse the same games in the same words.
"""
