"""Conversion of files for ML-Agents 0.17 and earlier, which have a flat block per behaviour."""

import contextlib
from collections.abc import Iterator
from typing import Any

from envs.errors import suggest
from harness.errors import InputError
from harness.spec.draft import Draft, Setting
from harness.spec.mlagents.config import (
    Config,
    Hyperparameters,
    Memory,
    Network,
    SacHyperparameters,
    Trainer,
    hyperparameters_of,
)
from harness.spec.quantities import parse_flag, parse_number
from harness.spec.yaml_text import KeyPath

_DEFAULT = "default"
_HYPERPARAMETERS = {*Hyperparameters.model_fields, *SacHyperparameters.model_fields}
_SINCE_0_14 = {"self_play", "steps_per_update", "threaded", "init_path", "behavioral_cloning"}
_SET_BY_THE_TRAINER = {"model_path", "summary_path", "output_path"}
_SELF_PLAY_KEYS = {"play_against_current_self_ratio": "play_against_latest_model_ratio"}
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
_KNOWN = {
    *_NEW_PATHS,
    *_SWITCHED,
    *(key for _, keys in _SWITCHED.values() for key in keys),
    *Trainer.model_fields,
}
# Unity has removed these trainers. A list, since a file's value may not be hashable.
_CLONING_TRAINERS = ["imitation", "online_bc", "offline_bc"]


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


def convert(old: Draft, place: KeyPath) -> tuple[Draft, list[str]]:
    """Return the file in today's form and notes on it, given the path of its flat blocks.

    Each value keeps its line, for error messages.
    """
    blocks = old.get(*place)
    kept = {
        key: value
        for key, value in old.data.items()
        if key != "behaviors" and (place or key in Config.model_fields)
    }
    new = Draft(kept, {path: at for path, at in old.origins.items() if not path or path[0] in kept})
    notes = []
    keys = {key for block in blocks.values() if isinstance(block, dict) for key in block}
    if "max_steps" in keys and not place and not keys & _SINCE_0_14:
        notes.append(
            "max_steps counts agent steps here. Up to ML-Agents 0.13 it counted the scene's steps. "
            "If this file is that old, multiply it by the number of agents."
        )
    for name, block in blocks.items():
        if name in kept and not place:
            continue
        if isinstance(block, dict) and (trainer := block.get("trainer")) in _CLONING_TRAINERS:
            removed = (
                f"{old.origin((*place, name, 'trainer'))}: ML-Agents no longer has the trainer "
                f"{trainer}. To learn from demonstrations, use ppo with behavioral_cloning."
            )
            if name == _DEFAULT or len(blocks) == 1:
                raise InputError(removed)
            notes.append(f"{removed} The block {name} has no effect.")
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
        notes += _modernise(flat)
        for setting in _nested(flat):
            new.apply(Setting((*target, *setting.path), setting.value, setting.origin))
    return new, notes


def _modernise(flat: dict[Any, Setting]) -> Iterator[str]:
    """Rename or remove the keys that today's form lacks, in place, and yield a note for each."""
    trainer = flat["trainer"].value if "trainer" in flat else None
    others = _HYPERPARAMETERS - hyperparameters_of(trainer).model_fields.keys()
    for key in sorted(flat.keys() & others):
        del flat[key]  # The old trainers passed over each other's keys.
        yield f"{key} has no effect on {trainer or 'ppo'}."
    for key in sorted(flat.keys() & _SET_BY_THE_TRAINER):
        del flat[key]
        yield f"{key} has no effect: a run's files go into its folder."
    interval, count = (flat.pop(key, None) for key in ("train_interval", "num_update"))
    if given := interval or count:
        with contextlib.suppress(ValueError, ZeroDivisionError):  # Validation reports the value.
            numbers = [parse_number(each.value) if each else 1 for each in (interval, count)]
            given = Setting(given.path, numbers[0] / numbers[1], given.origin)
        if trainer == "sac":
            flat.setdefault("steps_per_update", given)
            yield "train_interval / num_update is taken as steps_per_update, in agent steps."
        else:
            yield f"train_interval and num_update have no effect on {trainer or 'ppo'}."
    if "self_play" in flat and isinstance((given := flat["self_play"]).value, dict):
        renamed = {_SELF_PLAY_KEYS.get(key, key): value for key, value in given.value.items()}
        flat["self_play"] = Setting(given.path, renamed, given.origin)
    for key in sorted(flat.keys() - _KNOWN, key=str):
        origin = flat.pop(key).origin
        hint = suggest(key, _KNOWN)
        yield f"{origin}: {key} is unknown, so it has no effect, as in ML-Agents. {hint}"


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
    settings = [*moved, *switched]
    if "reward_signals" not in flat:  # Those files always learned from the game's reward.
        settings.append(Setting(("reward_signals",), {"extrinsic": {}}, "the defaults"))
    return sorted(settings, key=lambda setting: len(setting.path))
