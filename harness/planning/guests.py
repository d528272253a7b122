"""Reads a population's frozen policies from their runs, and keeps copies of them.

A guest has one member, or many if it names all of a run's checkpoints or a folder of runs. Its copy
has the first member in its own folder, and the others in `1/`, `2/` and so on below that.
"""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping

from envs.errors import EnvSetupError, suggest
from envs.references import added_folders, resolve
from harness.data.plan import FrozenPolicy, Plan
from harness.errors import InputError, refuse
from harness.planning import warm_start
from harness.policy.description import PolicyDescription
from harness.spec.blocks.partners import GuestSpec
from harness.spec.resolving import Phase
from harness.store import weights
from harness.store.formats import ArrayFile, checksum
from harness.store.policies import PolicyFiles
from harness.store.run_folder import RunFolder
from harness.usercode import admitting, files, session

Members = Mapping[str, FrozenPolicy]


def load_guests(phase: Phase, plan: Plan, own: RunFolder | None, outer: RunFolder | None) -> Plan:
    """Return the plan with its guests' networks and weights. Refuse any that do not fit a slot.

    Copies come first, whatever has become of the runs that they are from: those in the phase's
    `own` folder, and then those that `reserve_copies` has left in the `outer` one.
    """
    if (population := plan.spec.population) is None:
        return plan
    replaceable = {
        each.policy for each in plan.trained_agents if population.draws_for(str(each.agent))
    }
    guests = {}
    problems = []
    for name, spec in _from_runs(plan):
        key = f"population.guests.{name}"
        try:
            guests[name] = (
                (own and _read_copy(own.guest(name), spec))
                or (outer and _read_copy(_reserved(outer, spec), spec))
                or _read_from_runs(spec, plan)
            )
        except InputError as error:
            problems.append(phase.problem(key, str(error)))
            continue
        for guest in guests[name].values():
            found = [
                guest.mismatch(name, each, plan.policies[each]) for each in sorted(replaceable)
            ]
            problems += [
                phase.problem(key, text) for text in [_missing_code(guest), *found] if text
            ]
    refuse(problems)
    # A guest's code may have come with folders of its own.
    search_path = dict.fromkeys(
        [*plan.search_path, *filter(sys.path.__contains__, added_folders())]
    )
    return dataclasses.replace(plan, guests=guests, search_path=tuple(search_path))


def keep_copies(plan: Plan, folder: RunFolder) -> None:
    """Store each guest in the run's folder, unless a copy from the same source is there."""
    for name, spec in _from_runs(plan):
        _write_copy(folder.guest(name), spec, plan.guests[name])


def reserve_copies(plan: Plan, outer: RunFolder) -> None:
    """Store the guests for seeds, trials or a phase that begin later, so that all get the same.

    A guest with a network of the user's is left out, as only its own run has the code for it.
    """
    for name, spec in _from_runs(plan):
        if not any(each.description.network.users_class for each in plan.guests[name].values()):
            _write_copy(_reserved(outer, spec), spec, plan.guests[name])


def _from_runs(plan: Plan) -> Iterator[tuple[str, GuestSpec]]:
    guests = plan.spec.population.guests if plan.spec.population else {}
    return ((name, spec) for name, spec in guests.items() if spec.run)


def _source(spec: GuestSpec) -> dict[str, object]:
    """Return what a copy's file says about where it came from."""
    return spec.model_dump(include={"run", "policy", "weights"})


def _reserved(outer: RunFolder, spec: GuestSpec) -> PolicyFiles:
    """Phases may give one name to different guests, so these copies are named by their source."""
    return outer.guest(hashlib.sha256(json.dumps(_source(spec)).encode()).hexdigest()[:12])


def _missing_code(guest: FrozenPolicy) -> str | None:
    """Return why the guest's encoder or network cannot be imported, if it cannot."""
    try:
        if reference := guest.description.network.users_class:
            resolve(reference)
    except EnvSetupError as error:
        return str(error)
    return None


def _read_from_runs(spec: GuestSpec, plan: Plan) -> Members:
    members = {}
    described: dict[RunFolder, tuple[str, PolicyDescription, str | None]] = {}
    for saved in weights.find(str(spec.run), spec.weights):
        if saved.run not in described:
            described[saved.run] = *_admit(saved.run, spec, plan), saved.run.summary().get("id")
        policy, description, run_id = described[saved.run]
        if policy in saved.policy_names():
            members[saved.name] = FrozenPolicy(description, saved.read(policy).arrays, run_id)
    if not members:
        raise InputError(f"{spec.run} did not yet have {policy} at that checkpoint.")
    return members


def _admit(run: RunFolder, spec: GuestSpec, plan: Plan) -> tuple[str, PolicyDescription]:
    """Return the name and the description of the policy to take from a run, with its code."""
    policies = warm_start.stored_policies(run)
    name = spec.policy or (next(iter(policies)) if len(policies) == 1 else "")
    if name not in policies:
        problem = f"has no policy '{name}'" if name else "has several policies, so set `policy`"
        raise InputError(f"{run.path} {problem}. {suggest(name, policies)}")
    if policies[name].network.users_class:
        session.use(files.files_of([plan.spec]))  # The guest must not replace any of these.
    admitting.admit_policies(run, [policies[name].model_dump()])
    return name, policies[name]


def _folder_of(copy: PolicyFiles, index: int) -> PolicyFiles:
    return PolicyFiles(copy.storage.child(str(index))) if index else copy


def _write_copy(copy: PolicyFiles, spec: GuestSpec, members: Members) -> None:
    """The first member is written last, with the others' checksums, and so completes the copy."""
    if copy.has_weights("latest") and copy.read_weights("latest").notes.get("from") == _source(
        spec
    ):
        return
    for stale in filter(str.isdecimal, copy.storage.names()):
        copy.storage.remove(stale)
    others = [checksum(each.weights) for each in members.values()][1:]
    for index, (name, member) in reversed(list(enumerate(members.items()))):
        notes = {"member": name, "run_id": member.run_id}
        whole = {} if index else {"from": _source(spec), "others": others}
        folder = _folder_of(copy, index)
        folder.write_description(member.description.model_dump(mode="json"))
        folder.write_weights("latest", ArrayFile(member.weights, notes | whole))


def _read_copy(copy: PolicyFiles, spec: GuestSpec) -> Members | None:
    """Return a guest from its copy, or None if that is absent or from another source."""
    if not copy.has_weights("latest"):
        return None
    members = {}
    try:
        if (notes := copy.read_weights("latest").notes).get("from") != _source(spec):
            return None
        for index, expected in enumerate([None, *notes["others"]]):
            folder = _folder_of(copy, index)
            stored = folder.read_weights("latest")
            if expected and checksum(stored.arrays) != expected:
                raise ValueError("It is a member of another guest.")
            description = PolicyDescription.model_validate(folder.read_description())
            member = FrozenPolicy(description, stored.arrays, stored.notes["run_id"])
            members[stored.notes["member"]] = member
    except (InputError, KeyError, ValueError):
        raise InputError(
            f"{copy.storage.root} is damaged. Restore it, or delete it to take the guest from "
            f"{spec.run} again, which may have been trained on since."
        ) from None
    return members
