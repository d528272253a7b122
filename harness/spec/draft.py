"""A spec before it is checked: plain data that remembers where each value came from."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from harness.errors import InputError
from harness.spec import yaml_text
from harness.spec.blocks.environment import expand_env
from harness.spec.quantities import show
from harness.spec.yaml_text import KeyPath, dotted

# What a block's bare value stands for, so that one key can be set without losing that value.
_SHORTHANDS = {"policies": "sharing", "network": "kind", "algorithm": "name", "init_from": "run"}


@dataclass(frozen=True)
class Setting:
    """One value that replaces what the spec says, such as a flag's. None restores the default."""

    path: KeyPath
    value: Any
    # Where the value came from, for error messages.
    origin: str

    @classmethod
    def of(cls, key: str, value: Any, origin: str) -> "Setting":
        """Return the setting for a dotted key, such as `stop.env_steps`."""
        parts = [part.strip() for part in key.split(".")]
        if not all(parts) or len(parts) > yaml_text.MAX_DEPTH:
            raise InputError(f"{origin}: {show(key)} is not a key, such as stop.env_steps.")
        path = tuple(int(part) if part.isdecimal() and len(part) < 9 else part for part in parts)
        return cls(path, value, origin)

    @classmethod
    def parse(cls, text: str) -> "Setting":
        """Return the setting for the `key=value` of a `--set` flag. The value is YAML."""
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--set {show(text)} has no value. Write it as stop.env_steps=1e6.")
        document = yaml_text.parse(value, f"--set {key}")
        if document.problems:
            raise InputError(document.problems[0])
        return cls.of(key, document.data, "--set")


@dataclass
class Draft:
    """One phase's unchecked data, with the origin of each value."""

    data: dict[Any, Any]
    # A file and line, or a flag. A value without an entry has its parent's origin.
    origins: dict[KeyPath, str] = field(default_factory=dict)
    phase: str | None = None
    # Keys of other algorithms than its own, and the paths of those that have been left out.
    spare_keys: frozenset[str] = frozenset()
    dropped_keys: frozenset[KeyPath] = frozenset()

    def origin(self, path: KeyPath) -> str:
        """Return the file and line, or the flag, that the value at `path` came from."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((self.origins[prefix] for prefix in prefixes if prefix in self.origins), "spec")

    def get(self, *path: str | int) -> Any:
        """Return the value under these nested keys, or None if there is none."""
        value: Any = self.data
        for key in path:
            if isinstance(value, list) and isinstance(key, int) and key < len(value):
                value = value[key]
            else:
                value = value.get(key) if isinstance(value, dict) else None
        return value

    def copy(self) -> "Draft":
        """Return a deep copy."""
        return replace(self, data=copy.deepcopy(self.data), origins=dict(self.origins))

    def apply(self, setting: Setting) -> None:
        """Set one value in place, and create any blocks on the way to it."""
        path = setting.path
        parent: Any = self.data
        for depth, key in enumerate(path):
            if isinstance(parent, list) and isinstance(key, str) and len(parent) == 1:
                parent = parent[0]  # A list of one may be written without its brackets.
            if isinstance(parent, list) and key not in range(len(parent)):
                raise InputError(
                    f"{setting.origin}: {dotted(path[:depth])} is a list of {len(parent)}, "
                    f"counted from 0, so it has no '{key}'. Set a member or the whole list."
                )
            if depth == len(path) - 1:
                parent[key] = copy.deepcopy(setting.value)
                break
            child = parent[int(key)] if isinstance(parent, list) else parent.get(key)
            if not isinstance(child, dict | list) or child == []:
                parent[key] = expand_shorthand(key, child) if depth == 0 else {}
                self.origins.setdefault(path[: depth + 1], setting.origin)
            parent = parent[key]
        self.origins = {at: text for at, text in self.origins.items() if at[: len(path)] != path}
        self.origins[path] = setting.origin


def expand_shorthand(block: str | int, value: Any) -> dict[str, Any]:
    """Return the mapping that a top-level block's bare value stands for, or else an empty one."""
    if isinstance(value, str) and block == "env":
        return expand_env(value)
    if isinstance(value, str) and block in _SHORTHANDS:
        return {_SHORTHANDS[str(block)]: value}
    return {}


def differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield (path, old value, new value) for each key that differs. A missing key gives None."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), (*path, key))
    elif isinstance(new, dict) and new and old is None:
        yield from differences({}, new, path)
    elif old != new and repr(old) != repr(new):  # NaN differs from itself
        yield path, old, new
