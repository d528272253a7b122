"""Arranges the matches of an evaluation: scenarios, line-ups or cross-play."""

import itertools
from collections.abc import Sequence
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.evaluation.records import Match, Rules, Side
from harness.metrics.scores import changes_game
from harness.planning import scenarios
from harness.rollout.adapters.kind import kind_of
from harness.spec.draft import differences
from harness.spec.quantities import show
from harness.spec.yaml_text import dotted
from harness.store.evaluations import describe_game

_PROGRAM = "the build or fork"
# These say only what the players see of a game, which is checked against their spaces.
_VIEWS = ("env.downsample", "env.find_masks", "env.observations")


def in_scenarios(
    side: Side, names: Sequence[str], rules: Rules
) -> tuple[list[Match], dict[str, str]]:
    """Return a match for each scenario that `names` choose, and why any other cannot be played."""
    matches, skipped = [], {}
    kind = kind_of(side.plan.spec.env)
    for name, scenario in scenarios.choose(names, side.plan).items():
        if reason := scenarios.why_skipped(scenario, side.plan, side.cast, "--bots"):
            skipped[name] = reason
        else:
            plan = kind.in_scenario(side.plan, scenario) if scenario else side.plan
            matches.append(Match(name, rules, plan, side.parameters, (side,), scenario))
    return matches, skipped


def line_ups(side: Side, partner: Side, players: Sequence[int], rules: Rules) -> list[Match]:
    """Return the matches in which a side fills so many slots, by default each number of them."""
    if side.plan.has_late_spaces:
        raise InputError("--with needs a game with a fixed set of agents. Use --cross-play here.")
    _check_can_meet(side, [partner], "--with")
    count = len(side.plan.assignment)
    if max(players, default=0) > count:
        raise InputError(f"The game has {count} players, so --players must be from 0 to {count}.")
    return [
        Match(f"line-up-{own}", rules, side.plan, side.parameters, (side, partner), players=own)
        for own in sorted(set(players)) or range(count + 1)
    ]


def cross_play(sides: Sequence[Side], rules: Rules) -> list[Match]:
    """Return a match for each pair of sides, and for each side with itself."""
    host, *others = sides
    _check_can_meet(host, others, "--cross-play")
    for other in others:
        _check_same_game(host, other)
    matches = []
    for a, b in itertools.combinations_with_replacement(range(len(sides)), 2):
        pair = (sides[a],) if a == b else (sides[a], sides[b])
        # Their games may still differ in where they lie and how they are run.
        plan = sides[a].plan.in_game(host.plan.spec.env)
        matches.append(Match(f"{a}-{b}", rules, plan, host.parameters, pair))
    return matches


def game_differences(host: Side, other: Side) -> dict[str, tuple[Any, Any]]:
    """Return both values of each key in which two sides' games differ. A script has no game."""
    if other.policies is None:
        return {}
    first, second = ({"env": each.plan.spec.env.model_dump(mode="json")} for each in (host, other))
    found = {dotted(path): (ours, theirs) for path, ours, theirs in differences(first, second)}
    found = {key: pair for key, pair in found.items() if changes_game(key) and key not in _VIEWS}
    ours, theirs = host.record["game"], other.record["game"]
    if (ours and ours["digest"]) != (theirs and theirs["digest"]):
        found[_PROGRAM] = describe_game(ours), describe_game(theirs)
    return found


def _check_can_meet(host: Side, others: Sequence[Side], flag: str) -> None:
    """Refuse sides that cannot play together in the host's game."""
    plan = host.plan
    if len(plan.assignment) == 1:
        raise InputError(f"{flag} needs a game with two agents or more. Leave it out.")
    if plan.bot_slots:
        raise InputError(f"{flag} needs a game without bots. Add --set env.scenario=null.")
    for other in others:
        is_same_game = kind_of(plan.spec.env).game == kind_of(other.plan.spec.env).game
        if not is_same_game or other.unplayable(plan):
            raise InputError(
                f"{host.label} and {other.label} were not trained on the same game with the "
                "same agents and observations, so they cannot play together. Leave one out."
            )


def _check_same_game(host: Side, other: Side) -> None:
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
