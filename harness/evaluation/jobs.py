"""Plans what an `evaluate` command is to play. Nothing is written here."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from envs.meltingpot import scenarios
from envs.meltingpot.bots import catalogue
from envs.meltingpot.variant import Variant
from harness import redaction
from harness.errors import InputError
from harness.evaluation import targets
from harness.evaluation.request import EvalRequest
from harness.evaluation.targets import EvalTarget
from harness.evaluation.tasks import EvalTask
from harness.metrics.scores import changes_game
from harness.planning import scenarios as scenario_choice
from harness.planning.planner import missing_program
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.blocks.reporting import OWN
from harness.spec.draft import differences
from harness.spec.quantities import as_name, show
from harness.spec.section import is_reference
from harness.spec.yaml_text import dotted
from harness.store import remote, run_folder
from harness.store.evaluations import describe_game
from harness.store.run_folder import RunFolder
from harness.text import short_names

_PROGRAM = "the build or fork"
# These say only what the players see of a game, which is checked against their spaces.
_VIEWS = ("env.downsample", "env.find_masks", "env.observations")


@dataclass(frozen=True)
class EvalJob:
    """One stored evaluation: of one run, of a run and its partner, or of several in cross-play."""

    targets: Sequence[EvalTarget]
    output_dirs: Sequence[Path]
    tasks: Sequence[EvalTask]
    kind: Literal["scenarios", "cross_play", "line_ups"] = "scenarios"
    # By scenario: why it cannot be played.
    skipped: dict[str, str] = field(default_factory=dict)
    # All the substrate's scenarios, if any was asked for.
    scenarios: Sequence[str] = ()


def plan_jobs(request: EvalRequest) -> list[EvalJob]:
    """Load what the request names, and return its jobs. Raise `InputError` for what is refused."""
    _check_flags(request)
    first, *others = request.runs
    is_scripted = first == RANDOM or (is_reference(first) and _is_script(first))
    if is_scripted and not (others or request.cross_play):
        jobs = _random_jobs(request)
    elif request.experiment:
        raise InputError(f"--exp and its game are for `evaluate {RANDOM}`. A run has its own.")
    else:
        jobs = _run_jobs(request)
    for target in (target for job in jobs for target in job.targets):
        if request.video and (problem := kind_of(target.phase.spec.env).why_no_video()):
            raise InputError(f"--video: {problem}")
        if not request.address and (problem := missing_program(target.phase)):
            raise InputError(f"{problem} --env names another.")
    return jobs


def _check_flags(request: EvalRequest) -> None:
    """Refuse flags that do not go together."""
    if request.players and not request.partner:
        raise InputError("--players is for line-ups. Say who plays the other slots with --with.")
    if request.cross_play and request.partner:
        raise InputError("--cross-play and --with do not go together. Choose one.")
    if (request.cross_play or request.partner) and (request.scenarios or request.baselines):
        flag = "--with" if request.partner else "--cross-play"
        raise InputError(f"{flag} is in the runs' own game. Drop the flags for scenarios.")
    if request.cross_play and request.video:
        raise InputError("--cross-play makes no video. For one, play two runs with --with.")
    if (request.cross_play or request.partner) and request.weights == "all":
        raise InputError("--weights all scores a run by itself. Name one checkpoint's env steps.")
    if RANDOM in request.runs and len(request.runs) > 1 and not request.cross_play:
        raise InputError(f"`{RANDOM}` goes alone. To play a run against it, add --cross-play.")


def _run_jobs(request: EvalRequest) -> list[EvalJob]:
    """Return the jobs for trained runs. A sweep's folder stands for the runs in it."""
    scripts = [name for name in request.runs if request.cross_play and _is_script(name)]
    given = [run_folder.open_run(place) for place in request.runs if place not in scripts]
    runs = {run.path: run for folder in given for run in _trained_runs_in(folder) or [folder]}
    # Labels are chosen together, so that a partner's differs from the runs'.
    partner = _partner_run(request)
    paths = list(dict.fromkeys([*runs, *([partner.path] if partner else [])]))
    labels = dict(zip(paths, short_names(paths), strict=True)) if paths else {}
    loaded = [
        target
        for path, run in runs.items()
        for target in _load(request, run, labels[path], request.weights)
    ]
    if not request.cross_play:
        beside = _load_partner(request, partner, labels[partner.path]) if partner else None
        return [_job_of(request, each, beside) for each in loaded]
    if not loaded or len(loaded) + len(scripts) < 2:
        raise InputError(
            "--cross-play needs two runs or more. Name them, or a folder of seeds, or one run "
            f"and `{RANDOM}`."
        )
    output_dirs = [given[0].path] if len(given) == 1 else [each.output_dir for each in loaded]
    loaded += [targets.scripted(name, loaded[0]) for name in dict.fromkeys(scripts)]
    return [_cross_play_job(request, loaded, output_dirs)]


def _load(request: EvalRequest, run: RunFolder, label: str, weights: str) -> list[EvalTarget]:
    found = targets.from_run(run, label, weights, request.settings)
    return [_with_bots(request, target) for target in found]


def _with_bots(request: EvalRequest, target: EvalTarget) -> EvalTarget:
    """Return the target with the folder in `--bots`. Refuse a game that lacks its own bots."""
    plan = scenario_choice.with_bots_in(request.bots, target.policy_set.plan)
    if plan.bots and (problem := kind_of(plan.spec.env).why_no_bots(plan.bots, "--bots")):
        raise InputError(f"The game of {target.label} has bots. {problem}")
    phase = dataclasses.replace(
        target.phase, spec=target.phase.spec.model_copy(update={"env": plan.spec.env})
    )
    policy_set = dataclasses.replace(target.policy_set, plan=plan)
    return dataclasses.replace(target, policy_set=policy_set, phase=phase)


def _is_script(name: str) -> bool:
    """Return whether a name is `random`, or else is no folder and is `idle`, a bot or a script."""
    if name == RANDOM or remote.is_url(name) or remote.locate(name).exists():
        return name == RANDOM
    return name == IDLE or is_reference(name) or catalogue.may_be_bot(name)


def _partner_run(request: EvalRequest) -> RunFolder | None:
    """Return the run that `--with` names, if it names one."""
    is_run = request.partner and not _is_script(request.partner)
    return run_folder.open_run(str(request.partner)) if is_run else None


def _load_partner(request: EvalRequest, run: RunFolder, label: str) -> EvalTarget:
    # A checkpoint's env steps are the evaluated run's, and would mean nothing for its partner.
    weights = request.weights if request.weights in targets.SAVED_WEIGHTS else "latest"
    (partner,) = _load(request, run, label, weights)
    return partner


def _job_of(request: EvalRequest, target: EvalTarget, partner: EvalTarget | None) -> EvalJob:
    """Return one target's line-ups, or else its scenarios. `partner` is `--with`'s run, if any."""
    if request.partner is None:
        return _scenario_job(request, target, request.scenarios or [OWN])
    partner = partner or targets.scripted(request.partner, target)
    return _line_up_job(request, target, partner)


def _trained_runs_in(sweep: RunFolder) -> list[RunFolder]:
    """Return the seeds or trials that have saved a policy, so that the rest hold nothing up."""
    return [
        run for run in sweep.members() if any(part.policy_names() for part in [run, *run.phases()])
    ]


def _random_jobs(request: EvalRequest) -> list[EvalJob]:
    """Return the jobs of `random` or a script: one for `--exp`, or one for each substrate."""
    (script,) = request.runs
    if request.greedy or request.weights != "latest":
        raise InputError(f"`{script}` has no weights and no greedy actions. Leave those flags out.")
    output_dir = remote.locate(request.results_dir or "results") / as_name(script)

    def uniform(experiment: str) -> EvalTarget:
        target = _with_bots(request, targets.uniform(experiment, output_dir, request.settings))
        return targets.scripted(script, target)

    if request.experiment:
        target, run = uniform(request.experiment), _partner_run(request)
        partner = _load_partner(request, run, run.path.name) if run else None
        return [_job_of(request, target, partner)]
    if not request.scenarios or OWN in request.scenarios:
        raise InputError(f"`{script}` needs a game. Give --scenario NAME, or --exp NAME|FILE.")
    by_substrate: dict[str, list[str]] = {}
    for name, scenario in scenario_choice.choose(request.scenarios, None).items():
        by_substrate.setdefault(scenario.substrate if scenario else "", []).append(name)
    return [_scenario_job(request, uniform(name), names) for name, names in by_substrate.items()]


def _scenario_job(request: EvalRequest, target: EvalTarget, names: Sequence[str]) -> EvalJob:
    """Return the job that plays one target in the scenarios that `names` choose."""
    plan = target.policy_set.plan
    chosen = scenario_choice.choose(names, plan)
    cast = None if target.policy_set.policies is None else target.policy_set.cast
    reasons = {
        name: scenario_choice.why_skipped(each, plan, cast, "--bots")
        for name, each in chosen.items()
    }
    if all(chosen.values()) and (keys := _variant_keys(request)):
        raise InputError(
            f"A scenario is always played as DeepMind defined it, so --set {keys[0]} would have "
            "no effect. Leave it out, or add --scenario own."
        )
    substrate = next((each.substrate for each in chosen.values() if each), None)
    tasks = [
        _task(request, name, scenario=scenario)
        for name, scenario in chosen.items()
        if not reasons[name]
    ]
    return EvalJob(
        [target],
        [target.output_dir],
        tasks,
        "scenarios",
        {name: reason for name, reason in reasons.items() if reason},
        [each.name for each in scenarios.scenarios_of(substrate)] if substrate else [],
    )


def _variant_keys(request: EvalRequest) -> list[str]:
    """Return the keys in `--set` that make a variant of a substrate."""
    names = {"roles", *(each.name for each in dataclasses.fields(Variant))}
    paths = [each.path[:2] for each in request.settings if each.value is not None]
    return [f"env.{path[1]}" for path in paths if path[0] == "env" and path[-1] in names]


def _cross_play_job(
    request: EvalRequest, loaded: Sequence[EvalTarget], output_dirs: Sequence[Path]
) -> EvalJob:
    """Return the job that plays every pair of targets, and each target with itself."""
    targets.check_can_meet(loaded[0], loaded[1:], "--cross-play")
    for other in loaded[1:]:
        _check_same_game(loaded[0], other)
    # They may still differ in where the game lies and how it is run.
    game = loaded[0].policy_set
    loaded = [
        dataclasses.replace(each, policy_set=each.policy_set.in_game_of(game)) for each in loaded
    ]
    pairs = itertools.combinations_with_replacement(range(len(loaded)), 2)
    tasks = [_task(request, f"{a}-{b}", sides=(a,) if a == b else (a, b)) for a, b in pairs]
    return EvalJob(loaded, output_dirs, tasks, "cross_play")


def game_differences(host: EvalTarget, other: EvalTarget) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key in which two targets' games differ. A script has no game."""
    if other.policy_set.policies is None:
        return {}
    first, second = ({"env": e.phase.spec.env.model_dump(mode="json")} for e in (host, other))
    found = {dotted(path): (ours, theirs) for path, ours, theirs in differences(first, second)}
    found = {
        key: values for key, values in found.items() if changes_game(key) and key not in _VIEWS
    }
    if (host.game and host.game["digest"]) != (other.game and other.game["digest"]):
        found[_PROGRAM] = describe_game(host.game), describe_game(other.game)
    return found


def _check_same_game(host: EvalTarget, other: EvalTarget) -> None:
    """Refuse runs of different games, since a matrix in one of them would favour its run."""
    if found := redaction.redact(game_differences(host, other)):
        key, values = next(iter(found.items()))
        ours, theirs = ("unset" if value is None else show(value) for value in values)
        more = f" They also differ in {', '.join(list(found)[1:])}." if len(found) > 1 else ""
        remedy = f"--set {key}=VALUE" if key != _PROGRAM else "--env BUILD or --set env.fork=FOLDER"
        raise InputError(
            f"{host.label} and {other.label} were trained in different games: {key} is "
            f"{ours} in one and {theirs} in the other.{more} "
            f"Choose the game that all are to play, with {remedy}."
        )


def _line_up_job(request: EvalRequest, target: EvalTarget, partner: EvalTarget) -> EvalJob:
    """Return the job in which the target fills some slots and the partner the rest."""
    plan = target.policy_set.plan
    if plan.has_late_spaces:
        raise InputError("--with needs a game with a fixed set of agents. Use --cross-play here.")
    targets.check_can_meet(target, [partner], "--with")
    count = len(plan.assignment)
    if max(request.players, default=0) > count:
        raise InputError(f"The game has {count} players, so --players must be from 0 to {count}.")
    tasks = [
        _task(request, f"line-up-{players}", sides=(0, 1), players=players)
        for players in sorted(set(request.players)) or range(count + 1)
    ]
    return EvalJob([target, partner], [target.output_dir], tasks, "line_ups")


def _task(request: EvalRequest, name: str, **more: Any) -> EvalTask:
    return EvalTask(
        name,
        request.episodes,
        request.seed,
        greedy=request.greedy,
        video=request.video,
        trajectories=request.trajectories or request.observations,
        observations=request.observations,
        max_length=request.max_length,
        **more,
    )
