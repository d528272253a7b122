"""What can go wrong with a Unity game."""

from envs.errors import EnvSetupError


class UnityError(EnvSetupError):
    """A problem with a Unity game.

    The first line gives the cause and the remedy. Any others are the end of the player's log.
    """


class PlayerError(UnityError):
    """A build's player failed, and a new player may not."""


class MalformedError(ValueError):
    """A game sent invalid data.

    The message completes the sentence "The game sent ...", and the connection adds the log.
    """
