"""Pairs a run's policies with earlier ones, and finds which of their layers fit."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import gymnasium as gym

from envs.errors import EnvSetupError, suggest
from envs.references import resolve
from harness.data.plan import Plan
from harness.errors import refuse
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.model import InitSpec, Spec
from harness.spec.patterns import first_match, matching
from harness.spec.resolving import Phase
from harness.store.formats import Arrays

Policies = Mapping[str, PolicyDescription]


@dataclass(frozen=True)
class WeightSource:
    """What a new policy loads from an earlier one."""

    # The name of the earlier policy.
    source: str
    # Layers that do not fit, and so start afresh.
    skipped: frozenset[str]
    # What makes the same weights act otherwise in the new policy.
    changes: tuple[str, ...] = ()


def placeholder_policies(plan: Plan) -> dict[str, PolicyDescription]:
    """Return policies with made-up spaces, to check networks before a game reports its own."""
    space: gym.Space = gym.spaces.Discrete(2)
    return {
        name: PolicyDescription.for_spaces(plan.spec.network_for(name), space, space)
        for name in kind_of(plan.spec.env).expected_policies(plan) or ["any"]
    }


def pair_policies(spec: Spec, old: Collection[str], new: Iterable[str]) -> dict[str, str]:
    """Return the name of each new policy's source. New policies without one are left out.

    The first matching pattern of `init_from.policies` decides. Without that table, policies are
    paired by name, but a lone old policy is the source of all, unless it `_goes_on`.
    """
    table = spec.init_from.policies if spec.init_from else None
    if table is None:
        table = {name: name for name in old}
        if len(old) == 1 and not _goes_on(spec, *old):
            table = {"*": next(iter(old))}
    return {name: source for name in new if (source := first_match(table, name))}


def _goes_on(spec: Spec, behaviour: str) -> bool:
    """Return whether an earlier policy is just one of the behaviours that this game may have."""
    if not spec.env.has_late_spaces:
        return False
    expected = kind_of(spec.env).expected_policies(Plan(spec)) or []
    named = {*expected, *(pattern for _, pattern in spec.policy_patterns())}
    is_resumed = spec.init_from is not None and spec.init_from.progress
    return len(expected) != 1 and (is_resumed or behaviour in named)


def match_policies(phase: Phase, old: Policies, new: Policies) -> dict[str, WeightSource]:
    """Return where each new policy's weights come from, when all new policies are known.

    Refuse a pairing that is incomplete or that names an unknown policy, and what `fit` refuses.
    """
    init = init_of(phase)
    sources = pair_policies(phase.spec, old, new)
    problems = []
    if init.policies is None and (unpaired := [name for name in new if name not in sources]):
        problems.append(
            f"nothing says where {', '.join(unpaired)} should start: the earlier policies are "
            f"{', '.join(old)}. Map them, as in {{{unpaired[0]}: {next(iter(old))}}}."
        )
    for pattern, source in (init.policies or {}).items():
        if not matching(pattern, new):
            problems.append(f"this run has no policy '{pattern}'. {suggest(pattern, new)}")
        if source not in old:
            problems.append(unknown_source(source, old))
    refuse([phase.problem("init_from.policies", problem) for problem in problems])
    return fit(phase, old, new, sources)


def fit(
    phase: Phase, old: Policies, new: Policies, sources: Mapping[str, str]
) -> dict[str, WeightSource]:
    """Compare the layers of each pair in `sources`, and return what the new policy can load.

    Refuse layers whose shapes differ, unless `init_from.partial` is set.
    """
    problems = []
    fitted = {}
    for name, source in sources.items():
        mismatches = _mismatches(old[source], new[name])
        if mismatches and not init_of(phase).partial:
            problems.append(
                f"policy '{source}' does not fit '{name}': "
                f"{'; '.join([*mismatches.values()][:3])}. "
                "Use the same network, or set init_from.partial: true to load the layers that fit."
            )
        fitted[name] = WeightSource(
            source, frozenset(mismatches), tuple(_changed_meanings(old[source], new[name]))
        )
    refuse([phase.problem("init_from", problem) for problem in problems])
    return fitted


def changed_layers(description: PolicyDescription, weights: Arrays) -> str | None:
    """Return a sentence if a user's class no longer builds the layers of these weights."""
    if not (reference := description.network.users_class):
        return None
    before = {name: list(array.shape) for name, array in weights.items()}
    after = _layer_shapes(description)
    if description.traits.stock:  # Its weights also have target networks and connectors' states.
        before = {name: shape for name, shape in before.items() if name in after}
    if differences := _differences(before, after):
        first = next(iter(differences.values()))
        return f"{reference} has other layers than the saved weights: {first}."
    return None


def init_of(phase: Phase) -> InitSpec:
    """Return `init_from`, or its defaults for a phase that simply follows another."""
    return phase.spec.init_from or InitSpec()


def unknown_source(source: str, old: Policies) -> str:
    """Return the problem with a source that is none of the `old` policies."""
    return f"the earlier run has no policy '{source}'. {suggest(source, old)}"


def _mismatches(old: PolicyDescription, new: PolicyDescription) -> dict[str, str]:
    """Return a clause for each layer whose shape differs between two networks, by layer."""
    if old == new:
        return {}
    before, after = _layer_shapes(old), _layer_shapes(new)
    mismatches = _differences(before, after)
    if "normalizer.mean" in mismatches:  # An old count would keep fresh statistics from moving.
        mismatches.setdefault("normalizer.count", "normalizer.count goes with its mean")
    return mismatches


def _changed_meanings(old: PolicyDescription, new: PolicyDescription) -> Iterator[str]:
    """Yield a clause for each difference that no layer's shape shows."""
    has_continuous = new.codec().continuous > 0
    scales = ["action_scale"] if has_continuous else []
    for key in ("activation", "action_masks", "own_cell", *scales):
        if (was := getattr(old.network, key)) != (now := getattr(new.network, key)):
            yield f"network.{key} was {was} and is {now}"
    if has_continuous and old.style != new.style:
        yield "only sac squashes its continuous actions"
    pairs = {
        "observations": (old.parts, new.parts),
        "actions": (old.actions, new.actions),
    }
    for kind, (before, after) in pairs.items():
        names = [["/".join(map(str, part.path)) for part in parts] for parts in (before, after)]
        if names[0] != names[1]:
            yield f"its {kind} were {names[0]} and are {names[1]}"
        elif [(p.low, p.high, p.sizes) for p in before] != [
            (p.low, p.high, p.sizes) for p in after
        ]:
            yield f"its {kind} have other ranges"


def _differences(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, str]:
    return {
        layer: f"layer {layer} is {before.get(layer, 'absent')} there and "
        f"{after.get(layer, 'absent')} here"
        for layer in {**before, **after}
        if before.get(layer) != after.get(layer)
    }


def _layer_shapes(description: PolicyDescription) -> dict[str, list[int]]:
    """Return the shape of each array of the network that a description stands for."""
    users_class = None
    with contextlib.suppress(EnvSetupError):  # Building the network reports it.
        users_class = (name := description.network.users_class) and resolve(name)
    return _built_shapes(description.model_dump_json(), users_class)


@functools.lru_cache(maxsize=8)
def _built_shapes(description: str, users_class: Hashable) -> dict[str, list[int]]:
    """Build a network from JSON. The user's class is in the key, as it may be imported anew."""
    from harness.policy.network import PolicyNetwork  # It imports torch.

    policy = PolicyDescription.model_validate_json(description)
    if policy.traits.stock:
        from harness.rllib.stock import StockPolicy  # It imports RLlib.

        return {name: list(layer.shape) for name, layer in StockPolicy(policy).layers().items()}
    return {name: list(layer.shape) for name, layer in PolicyNetwork(policy).state_dict().items()}
