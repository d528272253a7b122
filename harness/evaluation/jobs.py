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
from harness.evaluation.request import Order
from harness.evaluation.targets import Subject
from harness.evaluation.tasks import Fixture
from harness.planning import scenarios as scenario_choice
from harness.rollout.adapters.unity import checks as unity_checks
from harness.spec.partners import RANDOM
from harness.spec.reporting import OWN
from harness.store import remote, run_folder
from harness.text import short_names


@dataclass(frozen=True)
class Event:
    """One stored evaluation: of one subject, or of several in cross-play."""

    subjects: Sequence[Subject]
    homes: Sequence[Path]
    fixtures: Sequence[Fixture]
    # By scenario: why it cannot be played.
    skipped: dict[str, str] = field(default_factory=dict)
    # All of the substrate's, if any was asked for.
    scenarios: Sequence[str] = ()


def plan_events(order: Order) -> list[Event]:
    if RANDOM in order.runs:
        events = _random_events(order)
    elif order.experiment or order.results_dir:
        raise InputError("--exp and --results-dir are for `evaluate random`. A run has its own.")
    else:
        given = [run_folder.open_run(place) for place in order.runs]
        # A seed or trial that has saved nothing does not hold the others up.
        inside = [
            [m for m in run.members() if any(p.policy_names() for p in [m, *m.phases()])]
            for run in given
        ]
        runs = {r.path: r for run, own in zip(given, inside, strict=True) for r in own or [run]}
        loaded = [
            targets.from_run(run, label, order.weights, order.settings)
            for run, label in zip(runs.values(), short_names(list(runs)), strict=True)
        ]
        targets.check_share_code(loaded)
        if order.cross_play:
            homes = [given[0].path] if len(given) == 1 else [each.home for each in loaded]
            events = [_cross_play(order, loaded, homes)]
        else:
            events = [_alone(order, subject, order.scenarios or [OWN]) for subject in loaded]
    for subject in (subject for event in events for subject in event.subjects):
        if order.video and (problem := scenario_choice.why_no_video(subject.entrant.plan)):
            raise InputError(f"--video: {problem}")
        if not order.address and (problem := unity_checks.missing_build(subject.phase)):
            raise InputError(f"{problem} --env names another.")
    return events


def _random_events(order: Order) -> list[Event]:
    if len(order.runs) > 1 or order.cross_play or order.greedy or order.weights != "latest":
        raise InputError("`random` goes alone, and has no weights and no greedy actions.")
    home = remote.locate(order.results_dir or "results") / RANDOM
    if order.experiment:
        subject = targets.uniform(order.experiment, home, order.settings)
        return [_alone(order, subject, order.scenarios or [OWN])]
    if not order.scenarios or OWN in order.scenarios:
        raise InputError("`random` needs a game. Give --scenario NAME, or --exp NAME|FILE.")
    by_substrate: dict[str, list[str]] = {}
    for name, scenario in scenario_choice.choose(order.scenarios, None).items():
        by_substrate.setdefault(scenario.substrate if scenario else "", []).append(name)
    return [
        _alone(order, targets.uniform(substrate, home, order.settings), names)
        for substrate, names in by_substrate.items()
    ]


def _alone(order: Order, subject: Subject, names: Sequence[str]) -> Event:
    plan = subject.entrant.plan
    chosen = scenario_choice.choose(names, plan)
    models = scenario_choice.find_models(order.bots, chosen)
    reasons = {
        name: scenario_choice.why_skipped(each, plan, models) for name, each in chosen.items()
    }
    substrate = next((each.substrate for each in chosen.values() if each), None)
    return Event(
        [subject],
        [subject.home],
        [
            _fixture(order, n, scenario=s, models=models)
            for n, s in chosen.items()
            if not reasons[n]
        ],
        {name: reason for name, reason in reasons.items() if reason},
        [each.name for each in scenarios.scenarios_of(substrate)] if substrate else [],
    )


def _cross_play(order: Order, loaded: Sequence[Subject], homes: Sequence[Path]) -> Event:
    if order.scenarios or order.video or order.baselines or order.bots:
        raise InputError(
            "--cross-play is in the runs' own game. Drop the flags for scenarios and video."
        )
    targets.check_can_meet(loaded)
    # Each run's agents are seated in the first one's game.
    game = loaded[0].entrant
    loaded = [dataclasses.replace(each, entrant=each.entrant.in_game_of(game)) for each in loaded]
    pairs = itertools.combinations_with_replacement(range(len(loaded)), 2)
    fixtures = [_fixture(order, f"{a}-{b}", sides=(a,) if a == b else (a, b)) for a, b in pairs]
    return Event(loaded, homes, fixtures)


def _fixture(order: Order, name: str, **more: Any) -> Fixture:
    return Fixture(
        name,
        order.episodes,
        order.seed,
        greedy=order.greedy,
        video=order.video,
        max_length=order.max_length,
        **more,
    )
