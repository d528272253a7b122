"""Checking of an ML-Agents file."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from envs.errors import suggest
from harness.errors import refuse
from harness.spec.draft import Draft, Setting
from harness.spec.mlagents import legacy
from harness.spec.mlagents.config import (
    Cloning,
    Config,
    Criteria,
    Curriculum,
    Hyperparameters,
    Memory,
    Network,
    RewardSignals,
    Sampler,
    SelfPlay,
    TorchSettings,
    hyperparameters_of,
    with_schedules,
)
from harness.spec.model import Spec
from harness.spec.patterns import matching
from harness.spec.problems import explain, located
from harness.spec.yaml_text import KeyPath


@dataclass(frozen=True)
class CheckedFile:
    """An ML-Agents file that has passed validation."""

    # The file in today's form, with the defaults merged into each behaviour.
    draft: Draft
    config: Config
    parameters: dict[str, Curriculum | Sampler]
    # The settings that named ML-Agents' keys, and so were applied before translation.
    applied: list[Setting]
    # On what has been converted from an older form, or left out.
    notes: list[str]


def is_config(data: dict[Any, Any]) -> bool:
    """Return whether a YAML file's data is an ML-Agents configuration, and not a spec."""
    if "env" in data or "phases" in data:
        return False
    has_spec_keys = bool(data.keys() & Spec.model_fields.keys())
    has_mlagents_keys = bool(data.keys() & {*Config.model_fields, "behaviours"} - {"debug"})
    return has_mlagents_keys or (not has_spec_keys and legacy.find_flat_blocks(data) is not None)


def read(draft: Draft, settings: Sequence[Setting]) -> CheckedFile:
    """Apply the settings that name ML-Agents' keys, and check the file. Raise `InputError`."""
    notes: list[str] = []
    if (place := legacy.find_flat_blocks(draft.data)) is not None:
        draft, notes = legacy.convert(draft, place)
    applied = [setting for setting in settings if setting.path[0] in Config.model_fields]
    problems = []
    for setting in applied:
        known = draft.get("behaviors")
        reaches_inside = setting.path[0] == "behaviors" and len(setting.path) > 2
        if reaches_inside and isinstance(known, dict) and (name := setting.path[1]) not in known:
            problems.append(f"{setting.origin}: no behaviour is '{name}'. {suggest(name, known)}")
        draft.apply(setting)
    problems += _keep_chosen_behaviours(draft, settings)
    _merge_defaults(draft)
    notes += _remove_ignored(draft)
    config = _validate(Config, draft, (), problems)
    if config and config.behaviors and not config.default_settings:
        problems += _unknown_behaviours(draft, config.behaviors)
    parameters = {}
    for name, data in _mapping_at(draft, "environment_parameters").items():
        if data is not None:
            model = Curriculum if isinstance(data, dict) and "curriculum" in data else Sampler
            path = ("environment_parameters", name)
            parameters[str(name)] = _validate(model, draft, path, problems)
    refuse(problems)
    return CheckedFile(draft, config, parameters, applied, notes)


def trainer_paths(draft: Draft) -> Iterator[KeyPath]:
    """Yield the paths of `default_settings` and of each behaviour's settings."""
    behaviours = draft.get("behaviors")
    names = behaviours if isinstance(behaviours, dict) else ()
    for path in [("default_settings",), *(("behaviors", name) for name in names)]:
        if isinstance(draft.get(*path), dict):
            yield path


def _mapping_at(draft: Draft, key: str) -> dict[Any, Any]:
    """Return a top-level block, or an empty one if it is missing or not a mapping."""
    block = draft.get(key)
    return block if isinstance(block, dict) else {}


def _validate(model: type[BaseModel], draft: Draft, at: KeyPath, problems: list[str]) -> Any:
    """Return the part of the draft at `at` as a `model`, or add to `problems` and return None."""
    try:
        return model.model_validate(draft.get(*at))
    except ValidationError as error:
        problems += explain(draft, error, at)
        return None


def last_setting(settings: Sequence[Setting], path: KeyPath) -> Setting | None:
    """Return the last of the settings for this path, which is the one that counts."""
    return next((item for item in reversed(settings) if item.path == path), None)


def _keep_chosen_behaviours(draft: Draft, settings: Sequence[Setting]) -> list[str]:
    """Drop the behaviours that `env.behaviours` leaves out, and return any problems.

    One file often serves many games, and the other games' settings must not cause errors.
    """
    chosen = last_setting(settings, ("env", "behaviours"))
    blocks = draft.get("behaviors")
    if not chosen or not chosen.value or not isinstance(blocks, dict):
        return []
    listed = chosen.value if isinstance(chosen.value, list) else [chosen.value]
    patterns = [str(item).partition("?team=")[0] for item in listed]
    names = list(map(str, blocks))
    kept = {name for pattern in patterns for name in matching(pattern, names)}
    draft.data["behaviors"] = {name: block for name, block in blocks.items() if str(name) in kept}
    return [
        f"{chosen.origin}: the file has no settings for '{pattern}'. {suggest(pattern, names)}"
        for pattern in patterns
        if not matching(pattern, names) and draft.get("default_settings") is None
    ]


def _merge_defaults(draft: Draft) -> None:
    """Merge `default_settings` into each behaviour, in place."""
    defaults = draft.get("default_settings")
    if isinstance(defaults, dict) and not defaults.get("reward_signals"):
        defaults = defaults | {"reward_signals": {"extrinsic": {}}}  # A behaviour adds to this.
    behaviours = _mapping_at(draft, "behaviors")
    for name, block in behaviours.items():
        block = {} if block is None else block
        behaviours[name] = _merged(_defaults_for(block, defaults), block)
        for path, origin in list(draft.origins.items()):
            if path[:1] == ("default_settings",):
                draft.origins.setdefault(("behaviors", name, *path[1:]), origin)


def _defaults_for(block: Any, defaults: Any) -> Any:
    """Return `default_settings` with only the hyperparameters that a behaviour's trainer has."""
    if not isinstance(block, dict) or not isinstance(defaults, dict):
        return defaults
    if not isinstance(given := defaults.get("hyperparameters") or {}, dict):
        return defaults
    default_class = hyperparameters_of(defaults.get("trainer_type"))
    block_class = hyperparameters_of(block.get("trainer_type") or defaults.get("trainer_type"))
    if block_class is not default_class:
        given = {key: value for key, value in given.items() if key in block_class.model_fields}
    elif block_class is Hyperparameters:
        # As in ML-Agents, the defaults' schedules are settled before a behaviour changes any.
        given = with_schedules(given)
    return {**defaults, "hyperparameters": given}


def _merged(defaults: Any, block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    defaults = defaults if isinstance(defaults, dict) else {}
    return {key: _merged(defaults.get(key), value) for key, value in {**defaults, **block}.items()}


def _remove_ignored(draft: Draft) -> Iterator[str]:
    """Remove the unknown keys that ML-Agents' reader passes over, and yield a note for each."""
    lenient: dict[KeyPath, type[BaseModel]] = {("torch_settings",): TorchSettings}
    for trainer in trainer_paths(draft):
        lenient |= {(*trainer, "self_play"): SelfPlay, (*trainer, "behavioral_cloning"): Cloning}
        signals = [(*trainer, "reward_signals", name) for name in RewardSignals.model_fields]
        for owner in [trainer, *signals]:
            lenient[*owner, "network_settings"] = Network
            lenient[*owner, "network_settings", "memory"] = Memory
    lenient |= dict.fromkeys(_criteria_paths(draft), Criteria)
    for path, model in lenient.items():
        block = draft.get(*path)
        unknown = block.keys() - model.model_fields.keys() if isinstance(block, dict) else ()
        for key in sorted(unknown, key=str):
            del block[key]
            hint = suggest(key, model.model_fields)
            place = f"{draft.origin((*path, key))}: {path[-1]}.{key}"
            yield f"{place} is unknown, so it has no effect, as in ML-Agents. {hint}"


def _criteria_paths(draft: Draft) -> Iterator[KeyPath]:
    """Yield the path of each lesson's `completion_criteria`."""
    for name in _mapping_at(draft, "environment_parameters"):
        lessons = draft.get(*(path := ("environment_parameters", name, "curriculum")))
        count = len(lessons) if isinstance(lessons, list) else 0
        yield from ((*path, index, "completion_criteria") for index in range(count))


def _unknown_behaviours(draft: Draft, known: Collection[str]) -> Iterator[str]:
    """Yield a problem for each behaviour that lessons wait for, but that is not trained."""
    places: dict[str, KeyPath] = {}
    for path in _criteria_paths(draft):
        has_next = draft.get(*path[:-2], int(path[-2]) + 1) is not None
        if has_next and (name := draft.get(*path, "behavior")) is not None:
            places.setdefault(str(name), (*path, "behavior"))
    for name, path in places.items():
        if name not in known:
            text = f"no behaviour is '{name}', so its lessons would never end."
            yield located(draft, path, f"{text} {suggest(name, known)}")
