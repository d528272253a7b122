"""From the names that a user gives to the scenarios that can be played."""

from collections.abc import Sequence
from pathlib import Path

from envs.errors import suggest
from envs.meltingpot import SUBSTRATES, scenarios
from envs.meltingpot.scenarios import Scenario
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of
from harness.spec.patterns import matching
from harness.spec.reporting import OWN

ALL = "all"


def choose(names: Sequence[str], plan: Plan | None) -> dict[str, Scenario | None]:
    """None is the run's own environment. Without a plan, any substrate's scenarios will do."""
    chosen: dict[str, Scenario | None] = {}
    for name in names:
        if name == OWN:
            chosen[OWN] = None
            continue
        substrate = plan and kind_of(plan.spec.env).substrate
        if plan and not substrate:
            raise InputError(f"Only Melting Pot has scenarios, such as '{name}'. Leave it out.")
        every = scenarios.all_scenarios()
        fitting = [key for key, each in every.items() if substrate in (None, each.substrate)]
        found = fitting if name == ALL else matching(name, fitting)
        if name in SUBSTRATES:
            found = [key for key in fitting if every[key].substrate == name]
        if not found:
            where = f" of {substrate}" if substrate else ""
            raise InputError(f"'{name}' is not a scenario{where}. {suggest(name, fitting)}")
        chosen |= {key: every[key] for key in found}
    return chosen


def why_skipped(scenario: Scenario | None, plan: Plan, models: Path | None) -> str | None:
    if scenario is None or models is None:
        return None
    if lacking := lacking_roles(scenario, list(plan.roles.values())):
        return f"No policy was trained as {', '.join(lacking)}. Train with that in env.roles."
    return scenarios.why_unplayable(scenario, models)


def find_models(named: str | None, chosen: dict[str, Scenario | None]) -> Path | None:
    if named is not None and not Path(named).is_dir():
        raise InputError(f"The bots' folder {named} does not exist. Name Melting Pot's assets.")
    return scenarios.models_folder(named).absolute() if any(chosen.values()) else None


def lacking_roles(scenario: Scenario, roles: Sequence[str]) -> list[str]:
    focal = {
        role for role, is_focal in zip(scenario.roles, scenario.is_focal, strict=True) if is_focal
    }
    return sorted(focal - set(roles))
