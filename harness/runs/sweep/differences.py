"""Finds the swept keys that make no difference: before training from the specs, and after it."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from harness.data.plan import Plan
from harness.errors import InputError
from harness.planning import effects, planner
from harness.runs.setup.preparing import PreparedRun
from harness.runs.sweep.state import SweepState, TrialParams, present_phase, source_of
from harness.spec import resolving
from harness.spec.model import Spec
from harness.spec.patterns import matches
from harness.spec.quantities import show
from harness.spec.resolving import Phase

# A key is tried with so many of its values, and beside so many combinations of the others.
_MOST_TRIED = 100


class _TrialPhase:
    """The settings that are in force in one phase of a trial."""

    def __init__(self, phase: Phase, plan_of: Callable[[Phase], Plan]) -> None:
        self.spec = phase.spec
        self._plan = functools.partial(plan_of, phase)
        self.of_run = effects.of_run(phase.spec)

    def trains_like(self, other: "_TrialPhase") -> bool:
        """Return whether the two are the same. Only then need the game be inspected."""
        return self.of_run == other.of_run and self.of_policies == other.of_policies

    def why_idle(self, key: str) -> str:
        """Return a phrase that says where or why a key has no effect."""
        if any(f"{key}.".startswith(f"{each}.") for each in effects.BYSTANDERS):
            return "on training"
        spec, plan = self.spec, self._plan()
        inner = key.partition("algorithm.")[2].partition(".")[0]
        for policy in effects.policy_names(plan):
            if inner and inner not in type(own := spec.algorithm_for(policy)).model_fields:
                return f"with {own.name}, which has no such setting"
            for idle, reason in effects.idle_keys(spec, plan, policy).items():
                if key.endswith(idle):
                    return reason
        return "on any policy that learns, as it is overridden or not used"

    @functools.cached_property
    def of_policies(self) -> tuple[object, list[dict[str, Any]]]:
        """Which agents share a policy, whatever its name, and each policy's settings."""
        spec, plan = self.spec, self._plan()
        frozen = ["*"] if spec.inference else spec.policies.frozen
        names = list(plan.assignment.values())
        return [names.index(name) for name in names] or spec.policies.sharing, [
            effects.of_policy(spec, plan, name, any(matches(each, name) for each in frozen))
            for name in effects.policy_names(plan)
        ]


def problems(prepared: PreparedRun, values: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """Yield a problem for each key of which two `values` always give the same trial."""
    plans = {_cast(each.resolved.spec): each.plan for each in prepared.prepared_phases}

    def plan_of(phase: Phase) -> Plan:
        if (cast := _cast(phase.spec)) not in plans:
            plans[cast] = planner.make_plan(phase, prepared.request.local)
        return plans[cast]

    def trial(params: TrialParams) -> list[_TrialPhase]:
        phases = resolving.resolve(source_of(prepared.phases, params, None))
        return [_TrialPhase(phase, plan_of) for phase in phases]

    for key, choices in values.items():
        # Among others, a value may be listed twice, which makes a random search favour it.
        own = list({_as_text(value): value for value in choices}.values())[:_MOST_TRIED]
        if len(own) == 1 < len(choices):
            yield f"{key} lists only {show(own[0])}, so its trials would be the same. Add others."
        groups = [own] if len(own) > 1 else []
        example = None
        others = _combinations({name: each for name, each in values.items() if name != key})
        for params in itertools.islice(others, _MOST_TRIED):
            if not groups:
                break
            # A trial that is refused says so when its turn comes.
            with contextlib.suppress(InputError):
                tried = [[(v, trial({**params, key: v})) for v in group] for group in groups]
                groups = [part for group in tried for part in _alike(group)]
                example = example or tried[0][0][1][-1]
        if not (groups and example):
            continue
        if len(groups[0]) == len(own):
            reason = example.why_idle(key)
            yield f"{key} has no effect {reason}, so its trials would be the same. Leave it out."
        else:
            first, second = map(show, groups[0][:2])
            yield f"{key} gives the same trial with {first} as with {second}. Drop one."


def keys_without_effect(state: SweepState) -> list[str]:
    """Return the keys whose trials, with all else equal, ended with the same weights and score.

    A spec cannot show that a game or a user's class ignores a setting, but a finished sweep does.
    """
    trials = state.trial_params
    ends = [_end_of(state, index) for index in range(len(trials))]
    is_all_alike = len(set(ends)) == 1
    idle = []
    for key in varied_keys(trials):
        groups: dict[str, list[int]] = {}
        for index, params in enumerate(trials):
            # If all trials ended alike, it does not matter what else differed.
            others = {} if is_all_alike else {**params, key: None}
            groups.setdefault(_as_text(others), []).append(index)
        varied = [g for g in groups.values() if key in varied_keys([trials[i] for i in g])]
        if varied and all(ends[i] and ends[i] == ends[g[0]] for g in varied for i in g):
            idle.append(key)
    return idle


def varied_keys(trials: Sequence[TrialParams]) -> list[str]:
    """Return the keys that have more than one value among the trials."""
    keys = trials[0] if trials else ()
    return [key for key in keys if any(params[key] != trials[0][key] for params in trials)]


def _end_of(state: SweepState, trial: int) -> str | None:
    """Return a fingerprint of a trial's final weights and scores, or None if any is missing."""
    ends = []
    for run in state.runs_of(trial):
        digests = present_phase(state.folder(run))[0].checkpoints.latest_digests()
        if not digests or (score := state.score(run)) is None:
            return None
        ends.append((digests, score))
    return _as_text(ends)


def _alike(trials: Sequence[tuple[Any, list[_TrialPhase]]]) -> list[list[Any]]:
    """Return the groups of two values or more whose trials train alike."""
    groups: list[tuple[list[_TrialPhase], list[Any]]] = []
    for value, phases in trials:
        same = (own for first, own in groups if all(map(_TrialPhase.trains_like, first, phases)))
        if group := next(same, None):
            group.append(value)
        else:
            groups.append((phases, [value]))
    return [group for _, group in groups if len(group) > 1]


def _combinations(values: Mapping[str, Sequence[Any]]) -> Iterator[TrialParams]:
    """Yield the first values, then each with one key changed, and then all the others."""
    first = {key: choices[0] for key, choices in values.items()}
    yield first
    for key, choices in values.items():
        yield from ({**first, key: value} for value in choices[1:])
    if len(values) > 1:
        yield from (
            dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())
        )


def _cast(spec: Spec) -> str:
    """Return a key for the settings that decide which policies there are, and their spaces."""
    env = spec.env.model_dump(exclude={"parameters"})
    return _as_text([env, spec.policies.sharing, spec.policies.pool, list(spec.policies.overrides)])


def _as_text(value: object) -> str:
    return json.dumps(value, default=str)
