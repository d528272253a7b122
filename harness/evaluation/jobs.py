"""Plans what an `evaluate` command is to play. Nothing is written here."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envs.meltingpot import scenarios
from harness.errors import InputError
from harness.evaluation import targets
from harness.evaluation.request import EvalRequest
from harness.evaluation.targets import EvalTarget
from harness.evaluation.tasks import EvalTask
from harness.planning import scenarios as scenario_choice
from harness.planning.planner import missing_program
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.partners import RANDOM
from harness.spec.blocks.reporting import OWN
from harness.store import remote, run_folder
from harness.store.run_folder import RunFolder
from harness.text import short_names


@dataclass(frozen=True)
class EvalJob:
    """One stored evaluation: of one run, or of several in cross-play."""

    targets: Sequence[EvalTarget]
    output_dirs: Sequence[Path]
    tasks: Sequence[EvalTask]
    # By scenario: why it cannot be played.
    skipped: dict[str, str] = field(default_factory=dict)
    # All the substrate's scenarios, if any was asked for. Its score needs every one.
    scenarios: Sequence[str] = ()


def plan_jobs(request: EvalRequest) -> list[EvalJob]:
    """Load what the request names, and return its jobs. Raise `InputError` for what is refused."""
    if RANDOM in request.runs:
        jobs = _random_jobs(request)
    elif request.experiment or request.results_dir:
        raise InputError("--exp and --results-dir are for `evaluate random`. A run has its own.")
    else:
        jobs = _run_jobs(request)
    for target in (target for job in jobs for target in job.targets):
        if request.video and (problem := kind_of(target.phase.spec.env).why_no_video()):
            raise InputError(f"--video: {problem}")
        if not request.address and (problem := missing_program(target.phase)):
            raise InputError(f"{problem} --env names another.")
    return jobs


def _run_jobs(request: EvalRequest) -> list[EvalJob]:
    """Return the jobs for trained runs. A sweep's folder stands for the runs in it."""
    given = [run_folder.open_run(place) for place in request.runs]
    runs = {run.path: run for folder in given for run in _trained_runs_in(folder) or [folder]}
    loaded = [
        targets.from_run(run, label, request.weights, request.settings)
        for run, label in zip(runs.values(), short_names(list(runs)), strict=True)
    ]
    targets.check_share_code(loaded)
    if not request.cross_play:
        return [_scenario_job(request, target, request.scenarios or [OWN]) for target in loaded]
    output_dirs = [given[0].path] if len(given) == 1 else [each.output_dir for each in loaded]
    return [_cross_play_job(request, loaded, output_dirs)]


def _trained_runs_in(sweep: RunFolder) -> list[RunFolder]:
    """Return the seeds or trials that have saved a policy, so that the rest hold nothing up."""
    return [
        run for run in sweep.members() if any(part.policy_names() for part in [run, *run.phases()])
    ]


def _random_jobs(request: EvalRequest) -> list[EvalJob]:
    """Return the jobs of `evaluate random`: one for `--exp`, or else one for each substrate."""
    if len(request.runs) > 1 or request.cross_play or request.greedy or request.weights != "latest":
        raise InputError("`random` goes alone, and has no weights and no greedy actions.")
    output_dir = remote.locate(request.results_dir or "results") / RANDOM
    if request.experiment:
        target = targets.uniform(request.experiment, output_dir, request.settings)
        return [_scenario_job(request, target, request.scenarios or [OWN])]
    if not request.scenarios or OWN in request.scenarios:
        raise InputError("`random` needs a game. Give --scenario NAME, or --exp NAME|FILE.")
    by_substrate: dict[str, list[str]] = {}
    for name, scenario in scenario_choice.choose(request.scenarios, None).items():
        by_substrate.setdefault(scenario.substrate if scenario else "", []).append(name)
    return [
        _scenario_job(request, targets.uniform(substrate, output_dir, request.settings), names)
        for substrate, names in by_substrate.items()
    ]


def _scenario_job(request: EvalRequest, target: EvalTarget, names: Sequence[str]) -> EvalJob:
    """Return the job that plays one target in the scenarios that `names` choose."""
    plan = target.policy_set.plan
    chosen = scenario_choice.choose(names, plan)
    models = scenario_choice.find_models(request.bots, chosen)
    reasons = {
        name: scenario_choice.why_skipped(each, plan, models) for name, each in chosen.items()
    }
    substrate = next((each.substrate for each in chosen.values() if each), None)
    tasks = [
        _task(request, name, scenario=scenario, models=models)
        for name, scenario in chosen.items()
        if not reasons[name]
    ]
    return EvalJob(
        [target],
        [target.output_dir],
        tasks,
        {name: reason for name, reason in reasons.items() if reason},
        [each.name for each in scenarios.scenarios_of(substrate)] if substrate else [],
    )


def _cross_play_job(
    request: EvalRequest, loaded: Sequence[EvalTarget], output_dirs: Sequence[Path]
) -> EvalJob:
    """Return the job that plays every pair of targets, and each target with itself."""
    if request.scenarios or request.video or request.baselines or request.bots:
        raise InputError(
            "--cross-play is in the runs' own game. Drop the flags for scenarios and video."
        )
    targets.check_can_cross_play(loaded)
    # All runs play in the first run's game.
    game = loaded[0].policy_set
    loaded = [
        dataclasses.replace(each, policy_set=each.policy_set.in_game_of(game)) for each in loaded
    ]
    pairs = itertools.combinations_with_replacement(range(len(loaded)), 2)
    tasks = [_task(request, f"{a}-{b}", sides=(a,) if a == b else (a, b)) for a, b in pairs]
    return EvalJob(loaded, output_dirs, tasks)


def _task(request: EvalRequest, name: str, **more: Any) -> EvalTask:
    return EvalTask(
        name,
        request.episodes,
        request.seed,
        greedy=request.greedy,
        video=request.video,
        max_length=request.max_length,
        **more,
    )
