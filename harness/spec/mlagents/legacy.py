"""Conversion of files for ML-Agents 0.17 and earlier, which have a flat block per behaviour."""

from typing import Any

from harness.spec.draft import Draft, Setting
from harness.spec.mlagents.config import (
    Config,
    Hyperparameters,
    Memory,
    Network,
    SacHyperparameters,
)
from harness.spec.quantities import parse_flag
from harness.spec.yaml_text import KeyPath

_DEFAULT = "default"
_HYPERPARAMETERS = {*Hyperparameters.model_fields, *SacHyperparameters.model_fields}
# Where each flat key lies in today's nested form.
_NEW_PATHS: dict[Any, KeyPath] = {
    "trainer": ("trainer_type",),
    "gamma": ("reward_signals", "extrinsic", "gamma"),
    "pretraining": ("behavioral_cloning",),
    **{key: ("hyperparameters", key) for key in _HYPERPARAMETERS},
    **{key: ("network_settings", key) for key in Network.model_fields},
}
# Blocks whose keys stood in every behaviour, and counted only if a switch was on.
_SWITCHED: dict[str, tuple[KeyPath, dict[str, str]]] = {
    "use_recurrent": (("network_settings", "memory"), {key: key for key in Memory.model_fields}),
    "use_curiosity": (
        ("reward_signals", "curiosity"),
        {"curiosity_strength": "strength", "curiosity_enc_size": "encoding_size"},
    ),
}


def find_flat_blocks(data: dict[Any, Any]) -> KeyPath | None:
    """Return the path of the mapping that holds a file's flat blocks, or None if it has none.

    They are at the top level, or in 0.17 under `behaviors`.
    """
    for place, blocks in [((), data), (("behaviors",), data.get("behaviors"))]:
        if not isinstance(blocks, dict):
            continue
        for name, block in blocks.items():
            if isinstance(block, dict) and name not in Config.model_fields:
                signs = {"trainer", "use_recurrent", *(() if place else _NEW_PATHS)}
                if block.keys() & signs:
                    return place
    return None


def convert(old: Draft, place: KeyPath) -> Draft:
    """Return the file in today's form, given the path of its flat blocks.

    Each value keeps its line, for error messages.
    """
    blocks = old.get(*place)
    kept = {
        key: value
        for key, value in old.data.items()
        if key != "behaviors" and (place or key in Config.model_fields)
    }
    new = Draft(kept, {path: at for path, at in old.origins.items() if not path or path[0] in kept})
    for name, block in blocks.items():
        if name in kept and not place:
            continue
        target = ("default_settings",) if name == _DEFAULT else ("behaviors", name)
        is_block = isinstance(block, dict | None)
        new.apply(Setting(target, {} if is_block else block, old.origin((*place, name))))
        if not is_block:
            continue
        sources = [owner for owner in (_DEFAULT, name) if isinstance(blocks.get(owner), dict)]
        flat = {
            key: Setting((key,), value, old.origin((*place, owner, key)))
            for owner in sources
            for key, value in blocks[owner].items()
        }
        for setting in _nested(flat):
            new.apply(Setting((*target, *setting.path), setting.value, setting.origin))
    return new


def _nested(flat: dict[Any, Setting]) -> list[Setting]:
    """Return one behaviour's flat settings with the paths that they have today."""
    switched = []
    for name, (path, keys) in _SWITCHED.items():
        members = {new: flat.pop(old).value for old, new in keys.items() if old in flat}
        if (switch := flat.pop(name, None)) is not None:
            try:
                block = members if parse_flag(switch.value) else None
            except ValueError:
                block = switch.value  # Validation reports that this is not a mapping.
            switched.append(Setting(path, block, switch.origin))
    moved = [
        Setting(_NEW_PATHS.get(key, (key,)), setting.value, setting.origin)
        for key, setting in flat.items()
    ]
    # Whole blocks go first, so that they do not replace what is moved into them.
    return sorted([*moved, *switched], key=lambda setting: len(setting.path))
