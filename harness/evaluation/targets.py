"""Loads what is to be evaluated: a run's saved policies, or uniform play."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from harness.data.plan import FrozenPolicy
from harness.errors import InputError
from harness.evaluation.tasks import PolicySet, for_playing
from harness.planning import planner, warm_start
from harness.planning.lessons import lessons_reached
from harness.rollout.adapters.kind import kind_of
from harness.spec import resolving, sources
from harness.spec.blocks.partners import RANDOM
from harness.spec.draft import Setting
from harness.spec.resolving import Phase
from harness.spec.sources import Experiment
from harness.store.run_folder import RunFolder

# These keys bear only on training, and may name code or runs that are not at hand.
_TRAINING_ONLY = (
    *("callbacks", "curriculum", "evaluation", "init_from", "population", "resources"),
    *("seeds", "self_play", "shaping", "sweep", "policies.frozen"),
)
_SETTABLE = ("env", "faults", "python_path")


@dataclass(frozen=True)
class EvalTarget:
    """What is evaluated: a set of policies, and the game that they were trained in."""

    label: str
    # Where its evaluations are stored.
    output_dir: Path
    policy_set: PolicySet
    phase: Phase
    # By policy: how far its weights were trained.
    env_steps: dict[str, int]
    # A rough guess at how long one episode takes.
    seconds: float


def from_run(run: RunFolder, label: str, weights: str, settings: Sequence[Setting]) -> EvalTarget:
    """Load a run's `latest` or `best` weights. A run with phases stands for its last phase.

    The game is at the lesson that training had reached.
    """
    run = warm_start.find_source(str(run.path), key=None)
    phase, policy_set = _policy_set(run.path, [*lessons_reached(run)], settings)
    descriptions = warm_start.stored_policies(run)
    files = {name: run.policy(name).read_weights(weights) for name in descriptions}
    for name, wanted in policy_set.plan.policies.items():
        if name not in descriptions or not descriptions[name].has_spaces_of(wanted):
            raise InputError(
                f"The game's agents or spaces are not those that {name} of {run.path} was trained "
                "on. Restore them, or leave out the --set that changes them."
            )
    policies = {name: FrozenPolicy(descriptions[name], file.arrays) for name, file in files.items()}
    env_steps = {name: file.notes.get("env_steps", 0) for name, file in files.items()}
    summary = run.summary()
    seconds = summary.get("seconds", 0) / max(1, summary.get("episodes", 0))
    policy_set = dataclasses.replace(policy_set, policies=policies)
    return EvalTarget(label, run.path, policy_set, phase, env_steps, seconds)


def uniform(experiment: Experiment, output_dir: Path, settings: Sequence[Setting]) -> EvalTarget:
    """Return the target that takes uniformly random actions in an experiment's game."""
    phase, policy_set = _policy_set(experiment, [], settings)
    return EvalTarget(
        RANDOM, output_dir, policy_set, phase, {}, policy_set.plan.episode_length / 1000
    )


def check_share_code(targets: Sequence[EvalTarget]) -> None:
    """Refuse runs that have different modules under one name.

    A process has one module of each name, so it would play every run with the first run's.
    """
    places: dict[str, Path] = {}
    for spec in (target.phase.spec for target in targets):
        for name in spec.user_packages():
            found = PathFinder.find_spec(name, spec.python_path)
            if found and places.setdefault(name, place := _place_of(found)) != place:
                raise InputError(
                    f"These runs have different modules named {name}: {places[name]} and {place}. "
                    "Evaluate them one by one, or choose one with --set python_path=FOLDER."
                )


def _place_of(module: ModuleSpec) -> Path:
    return Path(module.origin or next(iter(module.submodule_search_locations or ()))).resolve()


def check_can_cross_play(targets: Sequence[EvalTarget]) -> None:
    """Refuse runs that cannot play together in the first run's game."""
    first = targets[0].policy_set.plan
    if len(targets) < 2:
        raise InputError("--cross-play needs two runs or more. Name them, or a folder of seeds.")
    if len(first.assignment) == 1:
        raise InputError("--cross-play needs a game with two agents or more. Leave it out.")
    for other in targets[1:]:
        plan = other.policy_set.plan
        is_same_game = kind_of(first.spec.env).game == kind_of(plan.spec.env).game
        fits = is_same_game and plan.assignment.keys() == first.assignment.keys()
        if not fits or not all(
            first.policies[name].has_spaces_of(plan.policies[plan.assignment[agent]])
            for agent, name in first.assignment.items()
        ):
            raise InputError(
                f"{targets[0].label} and {other.label} were not trained on the same game with the "
                "same agents and observations, so they cannot play together. Leave one out."
            )


def _policy_set(
    experiment: Experiment, reached: Sequence[Setting], settings: Sequence[Setting]
) -> tuple[Phase, PolicySet]:
    """Resolve a spec for playing only, and return it with a `PolicySet` that has no weights.

    `reached` sets the parameters of the lessons reached, and `settings` are the user's `--set`.
    """
    for setting in settings:
        if setting.path[0] not in _SETTABLE:
            raise InputError(
                f"--set {setting.path[0]} has no effect on an evaluation. "
                f"Set only keys of {', '.join(_SETTABLE)}."
            )
        if setting.path == ("env", "base_port"):
            raise InputError("An evaluation's players take free ports. Leave out env.base_port.")
    source = sources.find(experiment)
    source = dataclasses.replace(source, drafts=source.drafts[:1])
    dropped = [Setting.of(key, None, "evaluate") for key in _TRAINING_ONLY]
    dropped.append(Setting(("stop",), {"env_steps": 1}, "evaluate"))
    (phase,) = resolving.resolve(source, [*dropped, *reached, *settings])
    plan = for_playing(planner.make_plan(phase, local=False))
    return phase, PolicySet(plan, None, plan.spec.env.game_parameters())
