"""Describes what a variant of a substrate can change, with the values that it has now."""

import textwrap
from typing import Any

from envs.meltingpot.components import components_in, objects_in
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import action_names, map_rows

# These say how objects look and are wired together, which a variant seldom changes.
_PLUMBING = {"Appearance", "AdditionalSprites", "StateManager", "Transform", "Animation"}
_LONGEST_VALUE = 60


def describe_changeable(substrate: Substrate) -> list[str]:
    """Return lines that show the players, the length, the actions, the map and the components."""
    simulation = substrate.settings(seed=0)["simulation"]
    legend = ", ".join(f"{char!r} {_prefabs(rule)}" for char, rule in substrate.legend.items())
    lines = [
        f"What can be changed in {substrate.name}, as it is now:",
        f"env.players: {len(substrate.agents)}",
        f"env.max_length: {substrate.max_steps}",
        f"env.disabled_actions: any of {', '.join(action_names(substrate.action_set))}",
        *textwrap.wrap(f"env.map: {legend}", 96, subsequent_indent="    "),
        *(f"    {row}".rstrip() for row in map_rows(simulation["map"])),
        "env.components:",
    ]
    for name, (owners, arguments) in sorted(_arguments_by_component(simulation).items()):
        shown = ", ".join(owners) if len(owners) <= 3 else f"{owners[0]} and {len(owners) - 1} more"
        values = ", ".join(f"{key}: {value}" for key, value in arguments.items())
        text = f"{name} (in {shown}): {{{values}}}"
        lines += textwrap.wrap(text, 96, initial_indent="    ", subsequent_indent="        ")
    return lines


def _arguments_by_component(simulation: Any) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Return each component's objects, and its short arguments. Those that differ say so."""
    found: dict[str, tuple[list[str], dict[str, str]]] = {}
    for owner, config in objects_in(simulation):
        for component in components_in(config):
            if component["component"] in _PLUMBING or not component.get("kwargs"):
                continue
            owners, arguments = found.setdefault(component["component"], ([], {}))
            owners += [] if owner in owners else [owner]
            for key, value in component["kwargs"].items():
                text = _as_text(value)
                text = text if len(text) <= _LONGEST_VALUE else "..."
                arguments[key] = text if arguments.get(key, text) == text else "(differs)"
    return found


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if hasattr(value, "items"):
        return f"{{{', '.join(f'{key}: {_as_text(each)}' for key, each in value.items())}}}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _prefabs(rule: Any) -> str:
    """Return the prefabs that a character places: all of a list, or one chosen at random."""
    if isinstance(rule, str):
        return rule
    return (" or " if rule["type"] == "choice" else "+").join(
        dict.fromkeys(map(_prefabs, rule["list"]))
    )
