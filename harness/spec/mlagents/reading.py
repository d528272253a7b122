"""Checks an ML-Agents file, and refuses by name what we do not offer."""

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
class Reading:
    # The file in today's form, with the defaults merged into each behaviour.
    draft: Draft
    config: Config
    parameters: dict[str, Curriculum | Sampler]
    # The settings that named the file's own keys.
    applied: list[Setting]


def is_config(data: dict[Any, Any]) -> bool:
    if "env" in data or "phases" in data:
        return False
    is_ours = bool(data.keys() & Spec.model_fields.keys())
    has_their_keys = bool(data.keys() & {*Config.model_fields, "behaviours"} - {"debug"})
    return has_their_keys or (not is_ours and legacy.flat_blocks(data) is not None)


def read(draft: Draft, settings: Sequence[Setting]) -> Reading:
    if (place := legacy.flat_blocks(draft.data)) is not None:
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
    problems += _take_out_what_is_not_offered(draft)
    config = _checked(Config, draft, (), problems)
    parameters, listed = {}, draft.get("environment_parameters")
    for name, data in listed.items() if isinstance(listed, dict) else ():
        if data is not None:
            model = Curriculum if isinstance(data, dict) and "curriculum" in data else Sampler
            parameters[str(name)] = _checked(
                model, draft, ("environment_parameters", name), problems
            )
    refuse(problems)
    return Reading(draft, config, parameters, applied)


def trainer_paths(draft: Draft) -> Iterator[KeyPath]:
    behaviours = draft.get("behaviors")
    names = behaviours if isinstance(behaviours, dict) else ()
    for path in [("default_settings",), *(("behaviors", name) for name in names)]:
        if isinstance(draft.get(*path), dict):
            yield path


def _checked(model: type[BaseModel], draft: Draft, at: KeyPath, problems: list[str]) -> Any:
    try:
        return model.model_validate(draft.get(*at))
    except ValidationError as error:
        problems += explain(draft, error, at)
        return None


def last_setting(settings: Sequence[Setting], path: KeyPath) -> Setting | None:
    return next((each for each in reversed(settings) if each.path == path), None)


def _keep_chosen_behaviours(draft: Draft, settings: Sequence[Setting]) -> list[str]:
    """One file often serves many games, and the others' settings must not stand in the way."""
    chosen, blocks = last_setting(settings, ("env", "behaviours")), draft.get("behaviors")
    if not chosen or not chosen.value or not isinstance(blocks, dict):
        return []
    listed = chosen.value if isinstance(chosen.value, list) else [chosen.value]
    patterns, names = [str(each).partition("?team=")[0] for each in listed], list(map(str, blocks))
    kept = {name for pattern in patterns for name in matching(pattern, names)}
    draft.data["behaviors"] = {name: block for name, block in blocks.items() if str(name) in kept}
    return [
        f"{chosen.origin}: the file has no settings for '{pattern}'. {suggest(pattern, names)}"
        for pattern in patterns
        if not matching(pattern, names) and draft.get("default_settings") is None
    ]


def _merge_defaults(draft: Draft) -> None:
    defaults, behaviours = draft.get("default_settings"), draft.get("behaviors")
    for name, block in behaviours.items() if isinstance(behaviours, dict) else ():
        block = {} if block is None else block
        behaviours[name] = _merged(_defaults_for(block, defaults), block)
        for path, origin in list(draft.origins.items()):
            if path[:1] == ("default_settings",):
                draft.origins.setdefault(("behaviors", name, *path[1:]), origin)


def _defaults_for(block: Any, defaults: Any) -> Any:
    if not isinstance(block, dict) or not isinstance(defaults, dict):
        return defaults
    if not isinstance(given := defaults.get("hyperparameters") or {}, dict):
        return defaults
    theirs = hyperparameters_of(defaults.get("trainer_type"))
    own = hyperparameters_of(block.get("trainer_type") or defaults.get("trainer_type"))
    if own is not theirs:
        given = {key: value for key, value in given.items() if key in own.model_fields}
    elif own is Hyperparameters:
        # As in ML-Agents, the defaults' schedules are settled before a behaviour changes any.
        given = with_schedules(given)
    return {**defaults, "hyperparameters": given}


def _merged(defaults: Any, own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    defaults = defaults if isinstance(defaults, dict) else {}
    return {key: _merged(defaults.get(key), value) for key, value in {**defaults, **own}.items()}


def _take_out_what_is_not_offered(draft: Draft) -> list[str]:
    problems, trainers = [], list(trainer_paths(draft))
    for trainer in trainers:
        others = " If that behaviour is another game's, name yours with --set env.behaviours=NAME."
        hint = others if len(trainers) > 1 and trainer[0] == "behaviors" else ""
        is_sac = draft.get(*trainer, "trainer_type") == "sac"
        for key, refusal in (_NOT_OFFERED | (_SAC_LACKS if is_sac else {})).items():
            path, holder = (*trainer, *key), draft.get(*trainer, *key[:-1])
            if isinstance(holder, dict) and holder.pop(key[-1], None) is not None:
                remedy = f"To go on without it, remove it or add --set {dotted(path)}=null."
                problems.append(located(draft, path, f"{refusal}. {remedy}{hint}"))
    return problems
