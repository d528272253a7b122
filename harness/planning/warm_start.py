"""Starts a run's policies from those of another run or phase."""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
from pydantic import ValidationError

from envs.errors import EnvSetupError, suggest
from envs.references import resolve
from harness.data.plan import Plan
from harness.errors import InputError, RunError, refuse
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.model import InitSpec
from harness.spec.patterns import first_match, matching
from harness.spec.resolving import Phase
from harness.store import exposure, remote
from harness.store.checkpoints import PolicyState
from harness.store.evaluations import weights_record
from harness.store.formats import Arrays, DamagedError
from harness.store.run_folder import RunFolder
from harness.usercode import admitting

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


def find_source(path: str, key: str | None = "init_from") -> RunFolder:
    """Return the run at `path`, or the last of its phases that has saved policies.

    `key` is the setting that gave the path, for messages. Without one, a remote run's checkpoints
    are not fetched.
    """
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


def parent_of_seed(path: str, seed: int) -> str:
    """Return the run with this seed if `path` is a folder of seeds, and otherwise `path`."""
    folder = RunFolder(remote.locate(path))
    remote.fetch_outlines(folder.path, depth=1)
    seeds = [each.path.name for each in folder.members() if each.path.name.startswith("seed-")]
    if seeds and f"seed-{seed}" not in seeds:
        raise InputError(
            f"init_from: {path} has no seed-{seed} for seed {seed} to start from, only "
            f"{', '.join(seeds)}. Train those seeds, or name one run for all."
        )
    return f"{path.rstrip('/')}/seed-{seed}" if seeds else path


def stored_policies(run: RunFolder) -> dict[str, PolicyDescription]:
    """Return the description of each policy that a run has saved."""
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


def pair_policies(init: InitSpec, old: Collection[str], new: Iterable[str]) -> dict[str, str]:
    """Return the name of each new policy's source. New policies without one are left out.

    The first matching pattern of `init_from.policies` decides. Without that table, a lone old
    policy is the source of all, and several are paired with the new ones by name.
    """
    table = init.policies
    if table is None:
        table = {"*": next(iter(old))} if len(old) == 1 else {name: name for name in old}
    return {name: source for name in new if (source := first_match(table, name))}


def match_policies(phase: Phase, old: Policies, new: Policies) -> dict[str, WeightSource]:
    """Return where each new policy's weights come from, when all new policies are known.

    Refuse a pairing that is incomplete or that names an unknown policy, and what `fit` refuses.
    """
    init = _init_of(phase)
    sources = pair_policies(init, old, new)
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
            problems.append(_unknown_source(source, old))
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
        if mismatches and not _init_of(phase).partial:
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


class WarmStart:
    """An earlier run's weights, critics and reward models, read once. Optimisers start afresh."""

    def __init__(self, phase: Phase, run: RunFolder) -> None:
        self._phase = phase
        self._init = _init_of(phase)
        self._path = run.path
        # About the policies that have been given their weights so far.
        self.warnings: list[str] = []
        self._old = stored_policies(run)
        # The scenarios and bots that the weights have trained beside.
        self.met = exposure.met_by(run)
        self._weights = {
            name: run.policy(name).read_weights(self._init.weights).arrays for name in self._old
        }
        self.checksum = weights_record(self._weights, {})["checksum"]
        described = [each.model_dump() for each in self._old.values()]
        admitting.admit_policies(run, described, prefers_live=True)
        for name, description in self._old.items():
            if problem := changed_layers(description, self._weights[name]):
                raise InputError(phase.problem("init_from", f"{problem} Restore its code."))
        # Fresh critics would soon undo a trained actor. Only checkpoints have the old ones.
        checkpoint, damage = run.checkpoints.latest()
        if damage:
            start = f"those of {checkpoint.path}" if checkpoint else "fresh ones"
            self.warnings.append(f"{' '.join(damage)} The critics are {start}.")
        states = checkpoint.snapshot.policies if checkpoint else {}
        self._aux_modules = {name: state.aux_modules for name, state in states.items()}
        self._rewards = {
            name: {key: each for key, each in state.rewards.items() if "/optimizer/" not in key}
            for name, state in states.items()
        }

    @property
    def names(self) -> list[str]:
        """The names of the earlier run's policies."""
        return list(self._old)

    def assign_weights(self, new: Policies) -> tuple[dict[str, PolicyState], str]:
        """Return the new policies' first states, and a line that says where they come from."""
        return self._states(match_policies(self._phase, self._old, new), new)

    def __call__(self, name: str, description: PolicyDescription) -> tuple[PolicyState | None, str]:
        """Return `assign_weights` for one policy whose spaces a running game has just reported.

        The state is None if the policy has no source, and so starts afresh.
        """
        new = {name: description}
        try:
            fitted = fit(self._phase, self._old, new, pair_policies(self._init, self._old, new))
        except InputError as error:
            raise RunError(str(error)) from None
        states, line = self._states(fitted, new)
        warnings, self.warnings = self.warnings, []
        return states.get(name), " Warning: ".join([line, *warnings])

    def check_networks(self, expected: Iterable[str]) -> None:
        """Refuse networks that would not fit, before a game has reported its spaces.

        The `expected` policies are assumed to have the same spaces as their sources.
        """
        for source in (self._init.policies or {}).values():
            if source not in self._old:
                problem = _unknown_source(source, self._old)
                raise InputError(self._phase.problem("init_from.policies", problem))
        spec = self._phase.spec
        sources = pair_policies(self._init, self._old, expected)
        new = {
            name: self._old[source].model_copy(
                update={
                    "network": spec.network_for(name),
                    "style": spec.algorithm_for(name).needs.policy_style,
                }
            )
            for name, source in sources.items()
        }
        buildable = {
            name: source for name, source in sources.items() if not new[name].too_small_image()
        }
        fit(self._phase, self._old, new, buildable)

    def _states(
        self, fitted: Mapping[str, WeightSource], new: Policies
    ) -> tuple[dict[str, PolicyState], str]:
        states = {}
        by_start: dict[str, list[str]] = {}
        for name, origin in fitted.items():
            arrays = self._weights[origin.source].items()
            weights = {key: array for key, array in arrays if key not in origin.skipped}
            aux_modules = {} if origin.skipped else self._aux_modules.get(origin.source, {})
            rewards = self._rewards.get(origin.source, {})
            states[name] = PolicyState(weights, aux_modules=aux_modules, rewards=rewards)
            skipped = f", except {', '.join(sorted(origin.skipped))}" if origin.skipped else ""
            start = f"from the {self._init.weights} weights of {origin.source}{skipped}"
            by_start.setdefault(start, []).append(name)
            if origin.changes:
                self.warnings.append(
                    f"{name} will not act as {origin.source} did: {'; '.join(origin.changes)}."
                )
        by_start["afresh"] = [name for name in new if name not in states]
        clauses = [
            f"{', '.join(names)} {'start' if names[1:] else 'starts'} {start}"
            for start, names in by_start.items()
            if names
        ]
        return states, f"From {self._path}: {'; '.join(clauses)}."


def changed_layers(description: PolicyDescription, weights: Arrays) -> str | None:
    """Return a sentence if a user's class no longer builds the layers of these weights."""
    if not (reference := description.network.users_class):
        return None
    before = {name: list(array.shape) for name, array in weights.items()}
    if differences := _differences(before, _layer_shapes(description)):
        first = next(iter(differences.values()))
        return f"{reference} has other layers than the saved weights: {first}."
    return None


def _init_of(phase: Phase) -> InitSpec:
    """Return `init_from`, or its defaults for a phase that simply follows another."""
    return phase.spec.init_from or InitSpec()


def _unknown_source(source: str, old: Policies) -> str:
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
    for key in ("activation", "action_masks", *scales):
        if (was := getattr(old.network, key)) != (now := getattr(new.network, key)):
            yield f"network.{key} was {was} and is {now}"
    if has_continuous and old.style != new.style:
        yield "only sac squashes its continuous actions"
    pairs = {
        "observations": (old.observations, new.observations),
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

    layers = PolicyNetwork(PolicyDescription.model_validate_json(description)).state_dict()
    return {name: list(layer.shape) for name, layer in layers.items()}
