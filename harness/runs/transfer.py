"""Starts a run's policies from those of another run or phase."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from envs.errors import suggest
from harness.errors import InputError, refuse
from harness.metrics.targets import matching
from harness.policy.description import PolicyDescription
from harness.spec.model import InitSpec
from harness.spec.resolving import Phase
from harness.store.checkpoints import PolicyState
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder

Policies = Mapping[str, PolicyDescription]


@dataclass(frozen=True)
class Inheritance:
    source: str
    # Layers that do not fit, and so start afresh.
    skipped: frozenset[str]


def find_source(path: str) -> RunFolder:
    """The run itself, or the last of its phases that has saved policies."""
    run = RunFolder(Path(path))
    for candidate in [run, *reversed(run.phases())]:
        if candidate.policy_names():
            return candidate
    problem = "has saved no policy yet" if run.exists() else "is not a run's folder"
    raise InputError(f"init_from: {path} {problem}. Name a folder that holds `policies`.")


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


def match_policies(phase: Phase, old: Policies, new: Policies) -> dict[str, Inheritance]:
    """What each new policy takes over. Refuses what does not fit, unless asked for part of it."""
    init = phase.spec.init_from or InitSpec()
    problems, inheritances = [], {}
    for name, source in _sources(phase, init, old, new).items():
        misfits = _misfits(old[source], new[name])
        if misfits and not init.partial:
            problems.append(
                f"policy '{source}' does not fit '{name}': {'; '.join([*misfits.values()][:3])}. "
                "Use the same network, or set init_from.partial: true to load the layers that fit."
            )
        inheritances[name] = Inheritance(source, frozenset(misfits))
    refuse([phase.problem("init_from", problem) for problem in problems])
    return inheritances


def inherit(phase: Phase, run: RunFolder, new: Policies) -> tuple[dict[str, PolicyState], str]:
    """The first weights, and a line that says where they come from. Optimisers start afresh."""
    which = (phase.spec.init_from or InitSpec()).weights
    states, lines = {}, []
    for name, heir in match_policies(phase, stored_policies(run), new).items():
        arrays = run.policy(heir.source).read_weights(which).arrays
        states[name] = PolicyState(
            {k: array for k, array in arrays.items() if k not in heir.skipped}
        )
        skipped = f", except {', '.join(sorted(heir.skipped))}" if heir.skipped else ""
        lines.append(f"{name} starts from the {which} weights of {heir.source}{skipped}")
    lines += [f"{name} starts afresh" for name in new if name not in states]
    return states, f"From {run.path}: {'; '.join(lines)}."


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


def _misfits(old: PolicyDescription, new: PolicyDescription) -> dict[str, str]:
    if old == new:
        return {}
    before, after = _layer_shapes(old.model_dump_json()), _layer_shapes(new.model_dump_json())
    misfits = {
        layer: f"layer {layer} is {before.get(layer, 'absent')} there and "
        f"{after.get(layer, 'absent')} here"
        for layer in {**before, **after}
        if before.get(layer) != after.get(layer)
    }
    if "normalizer.mean" in misfits:  # An old count would keep fresh statistics from moving.
        misfits.setdefault("normalizer.count", "normalizer.count goes with its mean")
    return misfits


@functools.lru_cache(maxsize=8)
def _layer_shapes(description: str) -> dict[str, list[int]]:
    from harness.policy.network import PolicyNetwork

    layers = PolicyNetwork(PolicyDescription.model_validate_json(description)).state_dict()
    return {name: list(layer.shape) for name, layer in layers.items()}
