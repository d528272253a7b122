"""What can go wrong with a Unity game."""

from envs.errors import EnvSetupError


class UnityError(EnvSetupError):
    """The first line is the cause and the remedy. Any others are the end of the player's log."""


class PlayerError(UnityError):
    """A build's player broke in a way that a new one may not."""


class MalformedError(ValueError):
    """Completes the sentence "The game sent ...". The connection adds the log."""
