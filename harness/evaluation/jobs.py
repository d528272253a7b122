"""From an order to the fixtures that are to be played. Nothing is written here."""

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
from harness.spec.partners import RANDOM
from harness.spec.reporting import OWN
from harness.store import remote, run_folder
from harness.text import short_names


@dataclass(frozen=True)
class EvalJob:
    """One stored evaluation: of one subject, or of several in cross-play."""

    targets: Sequence[EvalTarget]
    output_dirs: Sequence[Path]
    tasks: Sequence[EvalTask]
    # By scenario: why it cannot be played.
    skipped: dict[str, str] = field(default_factory=dict)
    # All of the substrate's, if any was asked for.
    scenarios: Sequence[str] = ()


def plan_jobs(request: EvalRequest) -> list[EvalJob]:
    if RANDOM in request.runs:
        jobs = _random_jobs(request)
    elif request.experiment or request.results_dir:
        raise InputError("--exp and --results-dir are for `evaluate random`. A run has its own.")
    else:
        given = [run_folder.open_run(place) for place in request.runs]
        # A seed or trial that has saved nothing does not hold the others up.
        inside = [
            [m for m in run.members() if any(p.policy_names() for p in [m, *m.phases()])]
            for run in given
        ]
        runs = {r.path: r for run, own in zip(given, inside, strict=True) for r in own or [run]}
        loaded = [
            targets.from_run(run, label, request.weights, request.settings)
            for run, label in zip(runs.values(), short_names(list(runs)), strict=True)
        ]
        targets.check_share_code(loaded)
        if request.cross_play:
            output_dirs = (
                [given[0].path] if len(given) == 1 else [each.output_dir for each in loaded]
            )
            jobs = [_cross_play(request, loaded, output_dirs)]
        else:
            jobs = [_alone(request, target, request.scenarios or [OWN]) for target in loaded]
    for target in (target for job in jobs for target in job.targets):
        if request.video and (problem := kind_of(target.phase.spec.env).why_no_video()):
            raise InputError(f"--video: {problem}")
        if not request.address and (problem := missing_program(target.phase)):
            raise InputError(f"{problem} --env names another.")
    return jobs


def _random_jobs(request: EvalRequest) -> list[EvalJob]:
    if len(request.runs) > 1 or request.cross_play or request.greedy or request.weights != "latest":
        raise InputError("`random` goes alone, and has no weights and no greedy actions.")
    output_dir = remote.locate(request.results_dir or "results") / RANDOM
    if request.experiment:
        target = targets.uniform(request.experiment, output_dir, request.settings)
        return [_alone(request, target, request.scenarios or [OWN])]
    if not request.scenarios or OWN in request.scenarios:
        raise InputError("`random` needs a game. Give --scenario NAME, or --exp NAME|FILE.")
    by_substrate: dict[str, list[str]] = {}
    for name, scenario in scenario_choice.choose(request.scenarios, None).items():
        by_substrate.setdefault(scenario.substrate if scenario else "", []).append(name)
    return [
        _alone(request, targets.uniform(substrate, output_dir, request.settings), names)
        for substrate, names in by_substrate.items()
    ]


def _alone(request: EvalRequest, target: EvalTarget, names: Sequence[str]) -> EvalJob:
    plan = target.policy_set.plan
    chosen = scenario_choice.choose(names, plan)
    models = scenario_choice.find_models(request.bots, chosen)
    reasons = {
        name: scenario_choice.why_skipped(each, plan, models) for name, each in chosen.items()
    }
    substrate = next((each.substrate for each in chosen.values() if each), None)
    return EvalJob(
        [target],
        [target.output_dir],
        [_task(request, n, scenario=s, models=models) for n, s in chosen.items() if not reasons[n]],
        {name: reason for name, reason in reasons.items() if reason},
        [each.name for each in scenarios.scenarios_of(substrate)] if substrate else [],
    )


def _cross_play(
    request: EvalRequest, loaded: Sequence[EvalTarget], output_dirs: Sequence[Path]
) -> EvalJob:
    if request.scenarios or request.video or request.baselines or request.bots:
        raise InputError(
            "--cross-play is in the runs' own game. Drop the flags for scenarios and video."
        )
    targets.check_can_meet(loaded)
    # Each run's agents are seated in the first one's game.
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
