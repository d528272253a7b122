"""Checking of an ML-Agents file. A feature that we do not offer is refused by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from envs.errors import suggest
from harness.errors import refuse
from harness.spec.draft import Draft, Setting
from harness.spec.mlagents import legacy
from harness.spec.mlagents.config import (
    Config,
    Curriculum,
    Hyperparameters,
    Sampler,
    hyperparameters_of,
    with_schedules,
)
from harness.spec.model import Spec
from harness.spec.patterns import matching
from harness.spec.problems import explain, located
from harness.spec.yaml_text import KeyPath, dotted

_NOT_OFFERED: dict[KeyPath, str] = {
    ("reward_signals", "gail"): "GAIL is not offered",
    ("reward_signals", "curiosity"): "curiosity is not offered",
    ("reward_signals", "rnd"): "random network distillation (RND) is not offered",
    ("behavioral_cloning",): "behavioural cloning is not offered",
    (
        "init_path",
    ): "ML-Agents' own checkpoints cannot be loaded (--initialize-from takes our runs)",
}
_SAC_LACKS: dict[KeyPath, str] = {("network_settings", "memory"): "our SAC has no memory"}


@dataclass(frozen=True)
class CheckedFile:
    """An ML-Agents file that has passed validation."""

    # The file in today's form, with the defaults merged into each behaviour.
    draft: Draft
    config: Config
    parameters: dict[str, Curriculum | Sampler]
    # The settings that named ML-Agents' keys, and so were applied before translation.
    applied: list[Setting]


def is_config(data: dict[Any, Any]) -> bool:
    """Return whether a YAML file's data is an ML-Agents configuration, and not a spec."""
    if "env" in data or "phases" in data:
        return False
    has_spec_keys = bool(data.keys() & Spec.model_fields.keys())
    has_mlagents_keys = bool(data.keys() & {*Config.model_fields, "behaviours"} - {"debug"})
    return has_mlagents_keys or (not has_spec_keys and legacy.find_flat_blocks(data) is not None)


def read(draft: Draft, settings: Sequence[Setting]) -> CheckedFile:
    """Apply the settings that name ML-Agents' keys, and check the file. Raise `InputError`."""
    if (place := legacy.find_flat_blocks(draft.data)) is not None:
        draft = legacy.convert(draft, place)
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
    problems += _remove_unsupported(draft)
    config = _validate(Config, draft, (), problems)
    parameters = {}
    for name, data in _mapping_at(draft, "environment_parameters").items():
        if data is not None:
            model = Curriculum if isinstance(data, dict) and "curriculum" in data else Sampler
            path = ("environment_parameters", name)
            parameters[str(name)] = _validate(model, draft, path, problems)
    refuse(problems)
    return CheckedFile(draft, config, parameters, applied)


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


def _remove_unsupported(draft: Draft) -> list[str]:
    """Remove the features that we do not offer, and return a problem for each."""
    problems = []
    trainers = list(trainer_paths(draft))
    for trainer in trainers:
        others = " If that behaviour is another game's, name yours with --set env.behaviours=NAME."
        hint = others if len(trainers) > 1 and trainer[0] == "behaviors" else ""
        is_sac = draft.get(*trainer, "trainer_type") == "sac"
        for key, refusal in (_NOT_OFFERED | (_SAC_LACKS if is_sac else {})).items():
            path = (*trainer, *key)
            parent = draft.get(*path[:-1])
            if isinstance(parent, dict) and parent.pop(key[-1], None) is not None:
                remedy = f"To go on without it, remove it or add --set {dotted(path)}=null."
                problems.append(located(draft, path, f"{refusal}. {remedy}{hint}"))
    return problems
