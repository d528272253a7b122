"""Starts a run's policies from those of another run or phase."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
from pydantic import ValidationError

from envs.errors import suggest
from harness.data.plan import Plan
from harness.errors import InputError, RunError, refuse
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.model import InitSpec
from harness.spec.patterns import first_match, matching
from harness.spec.resolving import Phase
from harness.store import remote
from harness.store.checkpoints import PolicyState
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder

Policies = Mapping[str, PolicyDescription]


@dataclass(frozen=True)
class WeightSource:
    source: str
    # Layers that do not fit, and so start afresh.
    skipped: frozenset[str]


def find_source(path: str, key: str | None = "init_from") -> RunFolder:
    """The run itself, or the last of its phases that has saved policies."""
    run = RunFolder(remote.locate(path) if "://" in path else Path(path))
    # Only a new run's start takes the critics that checkpoints hold.
    remote.fetch(run.path, [name for name in remote.BULK if not key or name != "checkpoints"])
    for candidate in [run, *reversed(run.phases())]:
        if candidate.policy_names():
            return candidate
    where = f"{key}: " if key else ""
    if members := run.members():
        raise InputError(f"{where}{path} holds several runs. Name one, such as {members[0].path}.")
    problem = "has saved no policy yet" if run.exists() else "is not a run's folder"
    raise InputError(f"{where}{path} {problem}. Name a folder that holds `policies`.")


def stored_policies(run: RunFolder) -> dict[str, PolicyDescription]:
    policies = {}
    for name in run.policy_names():
        try:
            policies[name] = PolicyDescription.model_validate(run.policy(name).read_description())
        except ValidationError:
            raise DamagedError(
                run.policy(name).storage.root, "its description is not valid"
            ) from None
    return policies


def placeholder_policies(plan: Plan) -> dict[str, PolicyDescription]:
    """Return policies with made-up spaces, to check networks before a game reports its own."""
    space: gym.Space = gym.spaces.Discrete(2)
    return {
        name: PolicyDescription.for_spaces(plan.spec.network_for(name), space, space)
        for name in kind_of(plan.spec.env).expected_policies(plan) or ["any"]
    }


def match_policies(phase: Phase, old: Policies, new: Policies) -> dict[str, WeightSource]:
    """What each new policy takes over. Refuses what does not fit, unless asked for part of it."""
    init = phase.spec.init_from or InitSpec()
    return fit(phase, old, new, _sources(phase, init, old, new))


def fit(
    phase: Phase, old: Policies, new: Policies, sources: Mapping[str, str]
) -> dict[str, WeightSource]:
    init = phase.spec.init_from or InitSpec()
    problems, inheritances = [], {}
    for name, source in sources.items():
        mismatches = _mismatches(old[source], new[name])
        if mismatches and not init.partial:
            problems.append(
                f"policy '{source}' does not fit '{name}': "
                f"{'; '.join([*mismatches.values()][:3])}. "
                "Use the same network, or set init_from.partial: true to load the layers that fit."
            )
        inheritances[name] = WeightSource(source, frozenset(mismatches))
    refuse([phase.problem("init_from", problem) for problem in problems])
    return inheritances


class WarmStart:
    """An earlier run's policies, read once. Optimisers start afresh."""

    def __init__(self, phase: Phase, run: RunFolder) -> None:
        self._phase = phase
        self._init = phase.spec.init_from or InitSpec()
        self._path = run.path
        self._old = stored_policies(run)
        self._weights = {
            n: run.policy(n).read_weights(self._init.weights).arrays for n in self._old
        }
        # Fresh critics would soon undo a trained actor. Only checkpoints have them.
        checkpoint = run.checkpoints.latest()[0]
        states = checkpoint.snapshot.policies if checkpoint else {}
        self._aux_modules = {name: state.aux_modules for name, state in states.items()}

    def assign_weights(self, new: Policies) -> tuple[dict[str, PolicyState], str]:
        """The first weights, and a line that says where they come from."""
        return self._states(match_policies(self._phase, self._old, new), new)

    def __call__(self, name: str, description: PolicyDescription) -> tuple[PolicyState | None, str]:
        """For one policy that a game has just shown. With nothing to take, it starts afresh."""
        new = {name: description}
        try:
            states, line = self._states(fit(self._phase, self._old, new, self._pair([name])), new)
        except InputError as error:
            raise RunError(str(error)) from None
        return states.get(name), line

    def check_networks(self, likely: Iterable[str]) -> None:
        """Before a game has shown its spaces, supposes that they are as they were."""
        for source in (self._init.policies or {}).values():
            if source not in self._old:
                problem = f"the earlier run has no policy '{source}'. {suggest(source, self._old)}"
                refuse([self._phase.problem("init_from.policies", problem)])
        sources, spec = self._pair(likely), self._phase.spec
        new = {
            name: self._old[source].model_copy(
                update={
                    "network": spec.network_for(name),
                    "style": spec.algorithm_for(name).needs.policy_style,
                }
            )
            for name, source in sources.items()
        }
        possible = {
            name: source for name, source in sources.items() if not new[name].too_small_image()
        }
        fit(self._phase, self._old, new, possible)

    @property
    def names(self) -> list[str]:
        return list(self._old)

    def _pair(self, names: Iterable[str]) -> dict[str, str]:
        table = self._init.policies
        if table is None:
            table = {"*": self.names[0]} if len(self._old) == 1 else {n: n for n in self._old}
        return {name: source for name in names if (source := first_match(table, name))}

    def _states(
        self, targets: Mapping[str, WeightSource], new: Policies
    ) -> tuple[dict[str, PolicyState], str]:
        states, lines = {}, []
        for name, target in targets.items():
            arrays = self._weights[target.source].items()
            weights = {key: array for key, array in arrays if key not in target.skipped}
            aux_modules = {} if target.skipped else self._aux_modules.get(target.source, {})
            states[name] = PolicyState(weights, aux_modules=aux_modules)
            skipped = f", except {', '.join(sorted(target.skipped))}" if target.skipped else ""
            origin = f"the {self._init.weights} weights of {target.source}"
            lines.append(f"{name} starts from {origin}{skipped}")
        lines += [f"{name} starts afresh" for name in new if name not in states]
        return states, f"From {self._path}: {'; '.join(lines)}."


def _sources(phase: Phase, init: InitSpec, old: Policies, new: Policies) -> dict[str, str]:
    problems = []
    if init.policies is None:
        sources = {name: next(iter(old)) if len(old) == 1 else name for name in new}
        if orphans := [name for name, source in sources.items() if source not in old]:
            problems.append(
                f"nothing says where {', '.join(orphans)} should start: the earlier policies are "
                f"{', '.join(old)}. Map them, as in {{{orphans[0]}: {next(iter(old))}}}."
            )
    else:
        sources = {}
        for pattern, source in init.policies.items():
            if not matching(pattern, new):
                problems.append(f"this run has no policy '{pattern}'. {suggest(pattern, new)}")
            if source not in old:
                problems.append(f"the earlier run has no policy '{source}'. {suggest(source, old)}")
            sources = {**dict.fromkeys(matching(pattern, new), source), **sources}
    refuse([phase.problem("init_from.policies", problem) for problem in problems])
    return {name: sources[name] for name in new if name in sources}


def _mismatches(old: PolicyDescription, new: PolicyDescription) -> dict[str, str]:
    if old == new:
        return {}
    before, after = _layer_shapes(old.model_dump_json()), _layer_shapes(new.model_dump_json())
    mismatches = {
        layer: f"layer {layer} is {before.get(layer, 'absent')} there and "
        f"{after.get(layer, 'absent')} here"
        for layer in {**before, **after}
        if before.get(layer) != after.get(layer)
    }
    if "normalizer.mean" in mismatches:  # An old count would keep fresh statistics from moving.
        mismatches.setdefault("normalizer.count", "normalizer.count goes with its mean")
    return mismatches


@functools.lru_cache(maxsize=8)
def _layer_shapes(description: str) -> dict[str, list[int]]:
    from harness.policy.network import PolicyNetwork

    layers = PolicyNetwork(PolicyDescription.model_validate_json(description)).state_dict()
    return {name: list(layer.shape) for name, layer in layers.items()}
