"""Turns the scenario names that a user gives into the scenarios that can be played."""

import dataclasses
import itertools
from collections.abc import Sequence

from envs.meltingpot.scenarios import Scenario
from harness.data.plan import Plan, TrainedAgent
from harness.errors import InputError
from harness.rollout.adapters import meltingpot_games
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.reporting import OWN


def choose(names: Sequence[str], plan: Plan | None) -> dict[str, Scenario | None]:
    """Return the scenarios that these names or patterns stand for, by name.

    None stands for the run's environment. Without a plan the names also choose the game, so they
    are looked up in every Melting Pot substrate.
    """
    find = kind_of(plan.spec.env).find_scenarios if plan else meltingpot_games.find_scenarios
    chosen: dict[str, Scenario | None] = {}
    for name in names:
        chosen |= {OWN: None} if name == OWN else find(name)
    return chosen


def why_skipped(
    scenario: Scenario | None, plan: Plan, cast: Sequence[TrainedAgent] | None, setting: str
) -> str | None:
    """Return why this scenario cannot be played, or None if it can.

    `cast` are the agents that may fill its focal slots, or None if anyone can. `setting` is where
    the user names the bots' folder. Scenarios with the same cause get the same text.
    """
    if scenario is None:
        return None
    focal_roles = set(itertools.compress(scenario.roles, scenario.is_focal))
    if cast is not None and (lacking := sorted(focal_roles - {str(each.role) for each in cast})):
        return f"No policy was trained as {', '.join(lacking)}. Train with that in env.roles."
    try:  # The bots play the official game, whatever the run has changed in its own.
        official = kind_of(plan.spec.env).in_scenario(plan, scenario)
    except InputError as error:
        return str(error)
    return kind_of(official.spec.env).why_no_bots(scenario.bots, setting)


def with_bots_in(named: str | None, plan: Plan) -> Plan:
    """Return the plan with this folder of bots, if one is named, in place of its `env.bots`."""
    if named is None:
        return plan
    env = kind_of(plan.spec.env).with_bots_in(named)
    return dataclasses.replace(plan, spec=plan.spec.model_copy(update={"env": env}))
