"""Translation of a checked ML-Agents file. Each key is translated, or named in a note."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from harness.spec.draft import Draft, Setting
from harness.spec.mlagents import reading
from harness.spec.mlagents.config import Criteria, Curriculum, Sampler, Trainer
from harness.spec.mlagents.notes import notes_on
from harness.spec.mlagents.reading import CheckedFile
from harness.spec.mlagents.trainers import (
    algorithm_block,
    network_block,
    self_play_block,
)
from harness.spec.problems import AS_KEY
from harness.spec.quantities import as_name
from harness.spec.yaml_text import KeyPath, dotted

_ENV_KEYS: dict[str, KeyPath] = {
    "env_path": ("env", "path"),
    "env_args": ("env", "args"),
    "base_port": ("env", "base_port"),
    "num_areas": ("env", "num_areas"),
    "timeout_wait": ("env", "timeout"),
    "num_envs": ("resources", "envs_per_runner"),
}
# Keys of the spec whose values change how the file is translated.
_GUIDING_KEYS: list[KeyPath] = [("env", "behaviours"), ("policies", "sharing")]
_UNSET: dict[str, Any] = {"intrinsic_rewards": [], "cloning": False}
_NO_LIMIT = 10**9
_LONGEST_WINDOW = 10_000
# ML-Agents' defaults for restarts: one in a minute.
_RESTARTS, RESTART_SECONDS = 1, 60


@dataclass(frozen=True)
class Translation:
    """An ML-Agents file as a draft of a spec, with what a spec has no place for."""

    draft: Draft
    notes: list[str]
    # The file's `checkpoint_settings`, which stand for flags.
    options: dict[str, Any]
    applied: list[Setting]
    # Where the file has each of the options, as in "a.yaml:3: checkpoint_settings.resume".
    option_places: dict[str, str]


def translate(file: Draft, name: str, settings: Sequence[Setting]) -> Translation:
    """Check an ML-Agents file, and return it as a draft of the experiment `name`."""
    checked = reading.read(file, settings)
    config = checked.config
    # These change the translation, so they count as applied, like settings of ML-Agents' keys.
    guiding = list(filter(None, (reading.last_setting(settings, path) for path in _GUIDING_KEYS)))
    team_suffix = "-team*" if any(setting.value == "by_team" for setting in guiding) else ""
    trainers = {
        as_name(behaviour) + team_suffix: trainer for behaviour, trainer in config.behaviors.items()
    }
    if config.default_settings or not trainers:
        trainers["*"] = config.default_settings or Trainer()
    data = {
        "name": name,
        "env": {"kind": "unity", "behaviours": ["*"] if "*" in trainers else [*config.behaviors]},
        **_training_blocks(trainers),
    }
    draft = Draft(data, {(): file.origin(())})
    starts = _start_settings(checked)
    parameters = _parameter_settings(checked, team_suffix)
    for setting in [*_env_settings(checked), *parameters, *starts, *guiding]:
        draft.apply(setting)
    options = config.checkpoint_settings.model_dump(exclude_defaults=True)
    options.pop("train_model", None)
    options["resume"] = options.pop("load_model", False) or options.get("resume")
    options |= {"debug": config.debug}
    options["deterministic"] = any(t.network_settings.deterministic for t in trainers.values())
    notes = list(dict.fromkeys(notes_on(checked)))
    paths = {key: ("checkpoint_settings", key) for key in options}
    if config.checkpoint_settings.load_model:
        paths["resume"] = ("checkpoint_settings", "load_model")
    places = {key: f"{checked.draft.origin(path)}: {dotted(path)}" for key, path in paths.items()}
    options = {key: value for key, value in options.items() if value}
    return Translation(draft, notes, options, [*checked.applied, *guiding], places)


def restarts_for(limit: int, players: int) -> int:
    """Return `faults.max_restarts`. ML-Agents counts for each player, and we for the whole run."""
    return _NO_LIMIT if limit < 0 else limit * max(1, players)


def _start_settings(file: CheckedFile) -> Iterator[Setting]:
    """Yield a setting for each `init_path`. A bare name lies in the run of `initialize_from`."""
    given = file.config.checkpoint_settings
    results = PurePosixPath((given.results_dir or "results").replace("\\", "/"))
    trainers = {**file.config.behaviors, "*": file.config.default_settings}
    for name, trainer in trainers.items():
        if trainer is None or not trainer.init_path:
            continue
        if name != "*" and trainer.init_path == file.draft.get("default_settings", "init_path"):
            continue
        path = PurePosixPath(trainer.init_path.replace("\\", "/"))  # Also from Windows.
        if given.initialize_from:
            folder = results / given.initialize_from / name
            path = folder / path if len(path.parts) == 1 else path
            if path == folder / "checkpoint.pt":  # mlagents-learn has only noted what it loaded.
                continue
        key = ("default_settings", "init_path") if name == "*" else ("behaviors", name, "init_path")
        origin = f"{file.draft.origin(key)}{AS_KEY}{dotted(key)}"
        policy = name if name == "*" else as_name(name)
        yield Setting(("init_from", "checkpoints", policy), str(path), origin)


def _training_blocks(trainers: dict[str, Trainer]) -> dict[str, Any]:
    """Return the spec's blocks for policies, learning and checkpoints, from trainers by policy.

    `default_settings`, or else the first behaviour, gives the top-level blocks. The other
    behaviours become overrides.
    """
    blocks = {
        name: {
            "network": network_block(trainer),
            "algorithm": algorithm_block(trainer),
        }
        for name, trainer in trainers.items()
    }
    top_level = blocks.get("*") or next(iter(blocks.values()))
    overrides: dict[str, Any] = {}
    for name, policy_blocks in blocks.items():
        for key, block in policy_blocks.items():
            # What only the top level has must not be inherited.
            whole = {k: _UNSET[k] for k in _UNSET.keys() & top_level[key].keys()} | block
            if changes := {
                k: value for k, value in whole.items() if top_level[key].get(k) != value
            }:
                # An override with another algorithm inherits nothing, so it is given whole.
                overrides.setdefault(name, {})[key] = block if "name" in changes else changes
    self_play_blocks = {
        name: trainer.self_play for name, trainer in trainers.items() if trainer.self_play
    }
    self_play = (
        {**self_play_block(next(iter(self_play_blocks.values()))), "policies": [*self_play_blocks]}
        if self_play_blocks
        else None
    )
    budgets = {name: trainer.max_steps for name, trainer in trainers.items()}
    intervals = [
        max(1, t.max_steps // t.keep_checkpoints) if t.even_checkpoints else t.checkpoint_interval
        for t in trainers.values()
    ]
    checkpoints = {"every_agent_steps": min(intervals)}
    # Those that the file asks for by step are all kept, unless it says how many.
    given = {key for trainer in trainers.values() for key in trainer.model_fields_set}
    if "keep_checkpoints" in given or "checkpoint_interval" not in given:
        checkpoints["keep"] = max(trainer.keep_checkpoints for trainer in trainers.values())
    return {
        "policies": {"sharing": "by_role", "overrides": overrides},
        **top_level,
        "self_play": self_play,
        "stop": {"policy_agent_steps": budgets},
        "checkpoints": checkpoints,
    }


def _env_settings(file: CheckedFile) -> Iterator[Setting]:
    """Yield the settings for `env_settings`, `engine_settings` and `torch_settings`."""
    config = file.config
    origin = file.draft.origin
    given = config.env_settings
    for key, path in _ENV_KEYS.items():
        if (value := getattr(given, key)) is not None:
            yield Setting(path, value, origin(("env_settings", key)))
    for key, value in config.engine_settings:
        if value is not None:
            yield Setting(("env", key), value, origin(("engine_settings", key)))
    if given.seed is not None and given.seed >= 0:
        yield Setting(("seed",), given.seed, origin(("env_settings", "seed")))
    limit = given.restarts_rate_limit_n
    period = given.restarts_rate_limit_period_s
    if limit is not None or period or given.max_lifetime_restarts is not None:
        limit = 0 if given.max_lifetime_restarts == 0 else _RESTARTS if limit is None else limit
        players = given.num_envs if isinstance(given.num_envs, int) else 1
        faults = {"max_restarts": restarts_for(limit, players)}
        faults["within"] = period or RESTART_SECONDS
        yield Setting(("faults",), faults, origin(("env_settings",)))
    if (config.torch_settings.device or "").startswith("cuda"):
        yield Setting(("resources", "gpus"), 1, origin(("torch_settings", "device")))


def _parameter_settings(file: CheckedFile, team_suffix: str) -> Iterator[Setting]:
    """Yield a setting for each environment parameter: a value, a distribution or a curriculum."""
    for name, given in file.parameters.items():
        origin = file.draft.origin(("environment_parameters", name))
        if isinstance(given, Sampler) or len(given.curriculum) == 1:
            sampler = given if isinstance(given, Sampler) else given.curriculum[0].value
            yield Setting(("env", "parameters", name), _parameter(sampler), origin)
        else:
            yield Setting(("curriculum", name), _lessons(name, given, team_suffix), origin)


def _parameter(sampler: Sampler) -> Any:
    given = sampler.sampler_parameters
    return {
        "constant": given.value,
        "uniform": {"uniform": [given.min_value, given.max_value]},
        "gaussian": {"gaussian": [given.mean, given.st_dev]},
        "multirangeuniform": {"ranges": [list(interval) for interval in given.intervals]},
    }[sampler.sampler_type]


def _lessons(parameter: str, given: Curriculum, team_suffix: str) -> list[dict[str, Any]]:
    lessons: list[dict[str, Any]] = []
    before: Criteria | None = None
    for lesson in given.curriculum:
        name = lesson.name
        while any(name == earlier["name"] for earlier in lessons):
            name += "+"  # ML-Agents lets names repeat, but we resume by name.
        lessons.append({"name": name, "parameters": {parameter: _parameter(lesson.value)}})
        if before is not None:
            lessons[-2]["until"] = _until(before, team_suffix)
            lessons[-1]["reset"] = before.require_reset
        before = lesson.completion_criteria
    return lessons


def _until(criteria: Criteria, team_suffix: str) -> dict[str, Any]:
    policy = as_name(criteria.behavior) + team_suffix
    episodes = criteria.min_lesson_length
    until = {"policy": policy, "min_episodes": episodes}
    if criteria.measure == "progress":
        return {"progress": criteria.threshold, **until}
    window = min(max(1, episodes), _LONGEST_WINDOW)
    target = {"at_least": criteria.threshold, "over_episodes": window, "policy": policy}
    return {"target": target, **until}
