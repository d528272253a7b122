"""How a game is started. The engine's defaults are those of `mlagents-learn`."""

from collections.abc import Sequence
from dataclasses import dataclass

EDITOR_PORT = 5004
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Settings:
    """The options for starting a player, or for waiting for the Editor."""

    # A build, with or without its extension. None waits for the Editor.
    path: str | None = None
    args: Sequence[str] = ()
    # By default a free one for a build, and the Editor's own for the Editor.
    port: int | None = None
    # Seconds to wait for the player, at its start and at each exchange.
    timeout: float = 60.0
    seed: int = 0
    # Copies of the training area, in games that have a replicator.
    num_areas: int = 1
    no_graphics: bool = False
    width: int = 84
    height: int = 84
    quality_level: int = 5
    time_scale: float = 20.0
    # -1 is unlimited.
    target_frame_rate: int = -1
    capture_frame_rate: int = 60
    # By default a temporary folder, which goes when the player does.
    log_folder: str | None = None
    log_name: str = "player"
    # Where the Editor is listened for. A build always calls loopback.
    editor_address: str = LOOPBACK
