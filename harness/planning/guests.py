"""Reads a population's frozen policies from their runs, and keeps copies of them."""

import dataclasses
import sys

from envs.errors import EnvSetupError, suggest
from envs.references import added_folders, resolve
from harness.data.plan import FrozenPolicy, Plan
from harness.errors import InputError, refuse
from harness.planning import warm_start
from harness.policy.description import PolicyDescription
from harness.spec.blocks.partners import GuestSpec, PopulationSpec
from harness.spec.resolving import Phase
from harness.store.formats import ArrayFile
from harness.store.run_folder import RunFolder
from harness.usercode import admitting, files, session


def load_guests(phase: Phase, plan: Plan, folder: RunFolder | None) -> Plan:
    """Return the plan with its guests' networks and weights. Refuse any that do not fit a slot.

    A resumed run uses the copies in `folder`, whatever has become of the runs that they are from.
    """
    if (population := plan.spec.population) is None:
        return plan
    replaceable = {
        each.policy for each in plan.trained_agents if population.draws_for(str(each.agent))
    }
    guests = {}
    problems = []
    for name, spec in _from_runs(population):
        key = f"population.guests.{name}"
        try:
            guests[name] = (folder and _read_copy(folder, name, spec)) or _read_from_run(spec, plan)
        except InputError as error:
            problems.append(phase.problem(key, str(error)))
            continue
        if guests[name].description.network.users_class and (
            missing := _missing_code(guests[name])
        ):
            problems.append(phase.problem(key, missing))
        for policy in sorted(replaceable):
            if mismatch := guests[name].mismatch(name, policy, plan.policies[policy]):
                problems.append(phase.problem(key, mismatch))
    refuse(problems)
    # A guest's code may have come with folders of its own.
    search_path = dict.fromkeys(
        [*plan.search_path, *filter(sys.path.__contains__, added_folders())]
    )
    return dataclasses.replace(plan, guests=guests, search_path=tuple(search_path))


def keep_copies(plan: Plan, folder: RunFolder) -> None:
    """Store each guest in the run's folder, unless a copy from the same source is there."""
    if plan.spec.population is None:
        return
    for name, spec in _from_runs(plan.spec.population):
        if _read_copy(folder, name, spec) is None:
            guest = plan.guests[name]
            copy = folder.guest(name)
            copy.write_description(guest.description.model_dump(mode="json"))
            copy.write_weights("latest", ArrayFile(guest.weights, {"from": _source(spec)}))


def _from_runs(population: PopulationSpec) -> list[tuple[str, GuestSpec]]:
    return [(name, spec) for name, spec in population.guests.items() if spec.run]


def _source(spec: GuestSpec) -> dict[str, object]:
    """Return what a copy's file says about where it came from."""
    return spec.model_dump(include={"run", "policy", "weights"})


def _missing_code(guest: FrozenPolicy) -> str | None:
    """Return why the guest's encoder or network cannot be imported, if it cannot."""
    try:
        resolve(str(guest.description.network.users_class))
    except EnvSetupError as error:
        return str(error)
    return None


def _read_from_run(spec: GuestSpec, plan: Plan) -> FrozenPolicy:
    run = warm_start.find_source(str(spec.run), key=None)
    policies = warm_start.stored_policies(run)
    name = spec.policy or (next(iter(policies)) if len(policies) == 1 else "")
    if name not in policies:
        problem = f"has no policy '{name}'" if name else "has several policies, so set `policy`"
        raise InputError(f"{run.path} {problem}. {suggest(name, policies)}")
    if policies[name].network.users_class:
        session.use(files.files_of([plan.spec]))  # The guest must not replace any of these.
    admitting.admit_policies(run, [policies[name].model_dump()])
    return FrozenPolicy(policies[name], run.policy(name).read_weights(spec.weights).arrays)


def _read_copy(folder: RunFolder, name: str, spec: GuestSpec) -> FrozenPolicy | None:
    """Return the run's copy of a guest, or None if it is absent or from another source."""
    copy = folder.guest(name)
    if not copy.has_weights("latest"):
        return None
    try:
        if (stored := copy.read_weights("latest")).notes.get("from") != _source(spec):
            return None
        return FrozenPolicy(
            PolicyDescription.model_validate(copy.read_description()), stored.arrays
        )
    except (InputError, ValueError):
        raise InputError(
            f"{copy.storage.root} is damaged. Restore it, or delete it to take the guest from "
            f"{spec.run} again, which may have been trained on since."
        ) from None
