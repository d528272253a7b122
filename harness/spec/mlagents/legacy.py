"""Converts the files of ML-Agents 0.17 and earlier, which have a flat block for each behaviour."""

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
_HOMES: dict[Any, KeyPath] = {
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


def flat_blocks(data: dict[Any, Any]) -> KeyPath | None:
    """Where a file has its flat blocks, if it is such a file. In 0.17 they were in `behaviors`."""
    for place, blocks in [((), data), (("behaviors",), data.get("behaviors"))]:
        for name, block in blocks.items() if isinstance(blocks, dict) else ():
            if isinstance(block, dict) and name not in Config.model_fields:
                signs = {"trainer", "use_recurrent", *(() if place else _HOMES)}
                if block.keys() & signs:
                    return place
    return None


def convert(old: Draft, place: KeyPath) -> Draft:
    """Every value keeps the line that it came from."""
    blocks = old.get(*place)
    kept = {
        k: v
        for k, v in old.data.items()
        if k != "behaviors" and (place or k in Config.model_fields)
    }
    new = Draft(kept, {path: at for path, at in old.origins.items() if not path or path[0] in kept})
    for name, block in blocks.items():
        if name in kept and not place:
            continue
        home = ("default_settings",) if name == _DEFAULT else ("behaviors", name)
        is_block = isinstance(block, dict | None)
        new.apply(Setting(home, {} if is_block else block, old.origin((*place, name))))
        sources = [owner for owner in (_DEFAULT, name) if isinstance(blocks.get(owner), dict)]
        flat = {
            key: Setting((key,), value, old.origin((*place, owner, key)))
            for owner in (sources if is_block else ())
            for key, value in blocks[owner].items()
        }
        for setting in _regrouped(flat):
            new.apply(Setting((*home, *setting.path), setting.value, setting.origin))
    return new


def _regrouped(flat: dict[Any, Setting]) -> list[Setting]:
    switched = []
    for name, (home, keys) in _SWITCHED.items():
        members = {new: flat.pop(old).value for old, new in keys.items() if old in flat}
        if (switch := flat.pop(name, None)) is not None:
            try:
                block = members if parse_flag(switch.value) else None
            except ValueError:
                block = switch.value  # It is reported as not being a block.
            switched.append(Setting(home, block, switch.origin))
    moved = [Setting(_HOMES.get(key, (key,)), own.value, own.origin) for key, own in flat.items()]
    # Whole blocks go first, so that they do not replace what is moved into them.
    return sorted([*moved, *switched], key=lambda setting: len(setting.path))
