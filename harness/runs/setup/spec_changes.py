"""Which changes to its spec a resumed run can honour, and the messages about them."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness import redaction
from harness.data.plan import Plan
from harness.errors import InputError, refuse
from harness.metrics.env_settings import shown_preferences
from harness.planning import pairing, warm_start
from harness.redaction import is_variable
from harness.rollout.adapters.kind import kind_of
from harness.spec import resolving, sources, yaml_text
from harness.spec.draft import differences
from harness.spec.model import Spec
from harness.spec.quantities import show
from harness.spec.resolving import Phase
from harness.spec.yaml_text import KeyPath, dotted
from harness.store import run_folder
from harness.store.checkpoints import Checkpoint
from harness.store.formats import NewerFormatError
from harness.store.run_folder import RunFolder

# What the stored weights and curves depend on, and the exceptions within those keys.
_FIXED = ["name", "seed", "env", "network", "algorithm.name", "inference"]
_FIXED += ["policies.sharing", "policies.pool", "algorithm.config", "algorithm.optimizer"]
_FREE = ["network.sequence_length"]


def check_begun_phases(before: Sequence[Phase], after: Sequence[Phase], current: int) -> None:
    """Refuse changes to how a phase began, to what a sweep has tried, or to a phase that is over.

    `before` are the phases that have begun, and those below the index `current` are over.
    """
    problems = []
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        for path, was, now in changes_between(old.spec.to_data(), new.spec.to_data()):
            if path[0] == "init_from" or _alters_sweep(path, old.spec, new.spec):
                problems.append(_cannot_change(new, path, was, now))
            elif index < current and path[0] not in ("python_path", "wandb", "report"):
                problems.append(new.problem(dotted(path), f"the phase {new.name} is over."))
    refuse(problems)


def check_against_checkpoint(
    phase: Phase, plan: Plan, run: RunFolder, checkpoint: Checkpoint
) -> list[str]:
    """Return a line for each change since the checkpoint, and refuse any that it cannot take."""
    old = spec_of(checkpoint)
    free = _FREE + [f"env.{key}" for key in kind_of(old.env).changeable_keys()]
    notes, problems = [], []
    for path, was, now in changes_between(old.to_data(), plan.spec.to_data()):
        if _is_within(path, _FIXED) and not _is_within(path, free):
            problems.append(_cannot_change(phase, path, was, now))
        elif path[0] not in ("python_path", "init_from", "description"):
            notes.append(f"{dotted(path)} changes from {_value(was)} to {_value(now)}.")
    if not problems:  # A change for all policies would be reported again for each.
        for name in checkpoint.snapshot.policies:
            problems += _override_problems(phase, old, plan.spec, name)
    problems += _lesson_problems(phase, plan.spec, checkpoint)
    refuse(problems)
    for name in checkpoint.snapshot.policies:
        before, after = (list(shown_preferences(each, name)) for each in (old, plan.spec))
        if before != after:
            raise InputError(_cannot_change(phase, ("network", "preferences"), before, after))
    if set(checkpoint.snapshot.policies) != set(plan.policies) or not _spaces_agree(run, plan):
        raise InputError(
            "The environment's agents or spaces are not those that this run was trained on. "
            "Restore them, or start a new run with --init-from."
        )
    for name, state in checkpoint.snapshot.policies.items():
        if problem := pairing.changed_layers(plan.policies[name], state.weights):
            raise InputError(f"{problem} Restore its code, or start a new run.")
    return notes


def changes_between(old: Any, new: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield the `differences` with keys hidden. A key that is renewed or moved changes nothing."""
    for path, was, now in differences(old, new):
        name = path[-1]
        is_key = [is_variable(each) or redaction.is_credential(name, each) for each in (was, now)]
        was, now = (redaction.redact({name: each})[name] for each in (was, now))
        if not (all(is_key) and (was == now or is_variable(was) or is_variable(now))):
            yield path, was, now


def _alters_sweep(path: KeyPath, old: Spec, new: Spec) -> bool:
    """Return whether a change alters what has been tried, or how it is judged.

    Seeds can be added, but not to a sweep. Trials can be added, but not to PBT's population.
    A suite may name other substrates, and any number of seeds for them.
    """
    if path == ("substrates",):
        return not (old.substrates and new.substrates)
    if path == ("seeds",) and not (new.substrates and new.seeds):
        return old.sweep is not None or not (old.seeds and new.seeds and new.seeds > old.seeds)
    if path == ("sweep", "trials") and old.sweep and new.sweep:
        is_pbt = old.sweep.scheduler is not None and old.sweep.scheduler.name == "pbt"
        return is_pbt or new.sweep.size < old.sweep.size
    return path[0] == "sweep" or (old.is_group and path == ("seed",))


def _override_problems(phase: Phase, old: Spec, new: Spec, policy: str) -> Iterator[str]:
    """Yield a problem if `policies.overrides` changes a policy's algorithm or its network."""
    prefix = ("policies", "overrides", policy)
    for key in ("name", "optimizer"):
        was, now = (getattr(spec.algorithm_for(policy), key) for spec in (old, new))
        if was != now:
            yield _cannot_change(phase, (*prefix, "algorithm", key), was, now)
    before, after = (spec.network_for(policy).model_dump() for spec in (old, new))
    for path, was, now in changes_between(before, after):
        if path != ("sequence_length",):
            yield _cannot_change(phase, (*prefix, "network", *path), was, now)


def _lesson_problems(phase: Phase, spec: Spec, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a problem for each curriculum that has lost the lesson that the run is in."""
    for name, curriculum in checkpoint.snapshot.progress["curricula"].items():
        if curriculum["lesson"] not in [lesson.name for lesson in spec.curricula().get(name, [])]:
            text = f"the run is in the lesson '{curriculum['lesson']}'. Keep it."
            yield phase.problem(f"curriculum.{name}".rstrip("."), text)


def spec_of(checkpoint: Checkpoint) -> Spec:
    """Return the checkpoint's spec, resolved anew so that newer keys have their defaults."""
    data = yaml_text.parse(checkpoint.spec, str(checkpoint.path / run_folder.SPEC)).data
    return resolving.resolve(sources.find(data))[0].spec


def _spaces_agree(run: RunFolder, plan: Plan) -> bool:
    try:
        stored = warm_start.stored_policies(run)
    except NewerFormatError:
        raise
    except InputError:
        return True  # Damaged descriptions are written anew.
    return all(
        stored[name].has_spaces_of(plan.policies[name]) for name in stored.keys() & plan.policies
    )


def _is_within(path: KeyPath, keys: list[str]) -> bool:
    return any(f"{dotted(path)}.".startswith(f"{key}.") for key in keys)


def _cannot_change(phase: Phase, path: KeyPath, was: object, now: object) -> str:
    return phase.problem(
        dotted(path),
        f"cannot change from {_value(was)} to {_value(now)} in a resumed run. "
        "Leave it as it was, or start a new run with --init-from.",
    )


def _value(value: object) -> str:
    return "unset" if value is None else show(value)
