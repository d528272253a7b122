"""Changes to a substrate: its players, map, length, components and actions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from envs.errors import EnvSetupError, suggest

MAX_MAP_SIDE = 200


@dataclass(frozen=True)
class Variant:
    """The settings of `MeltingPotEnv` that change the game. The defaults change nothing."""

    players: int | None = None
    map: str | Sequence[str] | None = None
    max_length: int | None = None
    components: Mapping[str, Mapping[str, Any]] | None = field(default_factory=dict)
    disabled_actions: Sequence[str] | None = ()
    # A module with `get_config` and `build`, in place of the substrate's own.
    config: str | None = None
    # The folder that holds a fork's `meltingpot` package. By default Python's own is played.
    fork: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        length = self.max_length
        if length is not None and not (isinstance(length, Integral) and 0 < int(length) < 2**31):
            raise EnvSetupError(f"max_length must be a whole number above 0, not {length!r}.")

    @property
    def changes_settings(self) -> bool:
        """Whether the level is built from other settings than its config gives."""
        return bool(self.map or self.max_length or self.components)

    def roles(self, standard: Sequence[str]) -> tuple[str, ...]:
        """Return a role for each player, in the proportions of the standard ones."""
        count = self.players or len(standard)
        return tuple(standard[index * len(standard) // count] for index in range(count))

    def action_set(self, actions: Sequence[Mapping[str, int]]) -> Sequence[Mapping[str, int]]:
        """Return the actions with their disabled parts set to 0, which does nothing."""
        disabled = self.disabled_actions or ()
        disabled = [disabled] if isinstance(disabled, str) else disabled
        names = action_names(actions)
        for name in disabled:
            if name not in names:
                raise EnvSetupError(
                    f"disabled_actions: there is no action '{name}'. {suggest(name, names)}"
                )
        if not disabled:
            return actions
        return [{**action, **dict.fromkeys(disabled, 0)} for action in actions]


def action_names(actions: Sequence[Mapping[str, int]]) -> list[str]:
    """Return the names of the parts that these actions are made of, such as `move` and `turn`."""
    return list(dict.fromkeys(name for action in actions for name in action))


def map_rows(text: str | Sequence[str]) -> list[str]:
    """Return a map's rows, padded to one length, without the blank lines around them."""
    lines = text.splitlines() if isinstance(text, str) else list(text)
    drawn = [index for index, line in enumerate(lines) if line.strip()]
    rows = lines[drawn[0] : drawn[-1] + 1] if drawn else []
    width = max((len(row.rstrip()) for row in rows), default=0)
    return [row.rstrip().ljust(width) for row in rows]


def checked_map(text: str | Sequence[str], characters: Collection[str]) -> str:
    """Return a map as Melting Pot writes it, or raise `EnvSetupError`."""
    rows = map_rows(text)
    if not rows or max(len(rows), len(rows[0])) > MAX_MAP_SIDE:
        raise EnvSetupError(f"map: it must have from 1 to {MAX_MAP_SIDE} rows and columns.")
    for number, row in enumerate(rows, 1):
        if unknown := [each for each in row if each not in characters and each != " "]:
            raise EnvSetupError(
                f"map: row {number} has {unknown[0]!r}, which stands for nothing in this game. "
                f"Use spaces and {' '.join(sorted(set(characters) - {' '}))}. "
                "--dry-run shows what they stand for."
            )
    if empty := [number for number, row in enumerate(rows, 1) if not row.strip()]:
        raise EnvSetupError(f"map: row {empty[0]} is empty. Fill it, or remove it.")
    return "\n".join(["", *rows, ""])
