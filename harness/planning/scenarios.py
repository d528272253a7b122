"""Turns the scenario names that a user gives into the scenarios that can be played."""

from collections.abc import Sequence
from pathlib import Path

from envs.meltingpot.scenarios import Scenario
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters import meltingpot
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.reporting import OWN


def choose(names: Sequence[str], plan: Plan | None) -> dict[str, Scenario | None]:
    """Return the scenarios that these names or patterns stand for, by name.

    None stands for the run's environment. Without a plan the names also choose the game, so they
    are looked up in every Melting Pot substrate.
    """
    find = kind_of(plan.spec.env).find_scenarios if plan else meltingpot.find_scenarios
    chosen: dict[str, Scenario | None] = {}
    for name in names:
        chosen |= {OWN: None} if name == OWN else find(name)
    return chosen


def why_skipped(scenario: Scenario | None, plan: Plan, models: Path | None) -> str | None:
    """Return why the run's policies cannot play this scenario, or None if they can."""
    if scenario is None or models is None:
        return None
    return kind_of(plan.spec.env).why_unplayable(scenario, plan, models)


def find_models(named: str | None, chosen: dict[str, Scenario | None]) -> Path | None:
    """Return the folder of the bots' saved models, or None if no scenario was chosen."""
    if named is not None and not Path(named).is_dir():
        raise InputError(f"The bots' folder {named} does not exist. Name Melting Pot's assets.")
    return meltingpot.bots_folder(named) if any(chosen.values()) else None
