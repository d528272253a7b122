"""Starts a run's policies from those of another run or phase."""

from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from harness.errors import InputError, RunError
from harness.planning.pairing import (
    Policies,
    WeightSource,
    changed_layers,
    fit,
    init_of,
    match_policies,
    pair_policies,
    unknown_source,
)
from harness.policy.description import PolicyDescription
from harness.spec.resolving import Phase
from harness.store import remote, weights
from harness.store.checkpoints import EXPERIENCE, PolicyState, name_of
from harness.store.evaluations import weights_record
from harness.store.formats import DamagedError
from harness.store.run_folder import RunFolder
from harness.usercode import admitting


def find_source(path: str, which: str = "latest", key: str = "init_from") -> RunFolder:
    """Return the run at `path`, or its last phase that has saved policies, if it has these weights.

    `key` is the setting that gave the path, for messages.
    """
    hint = "For a run from each, set `seeds`, or sweep init_from.run or init_from.weights."
    try:
        return weights.only(weights.find(path, which), hint * (key == "init_from")).run
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def parent_of_seed(path: str, seed: int, substrate: str | None) -> str:
    """Return the run with this seed if `path` is a folder of seeds, and otherwise `path`.

    Of a suite, only the runs of this substrate count, and a lone one serves every seed.
    """
    folder = RunFolder(remote.locate(path))
    remote.fetch_outlines(folder.path, depth=1)
    prefix = f"{substrate}-seed-" if (is_suite := folder.is_suite()) else "seed-"
    seeds = [each.path.name for each in folder.members() if each.path.name.startswith(prefix)]
    name = seeds[0] if is_suite and len(seeds) == 1 else f"{prefix}{seed}"
    if (seeds or is_suite) and name not in seeds:
        only = f", only {', '.join(seeds)}" if seeds else ""
        raise InputError(
            f"init_from: {path} has no {name} for seed {seed} to start from{only}. "
            "Train those seeds, or name one run for all."
        )
    return f"{path.rstrip('/')}/{name}" if seeds else path


def stored_policies(run: RunFolder, names: Iterable[str] = ()) -> dict[str, PolicyDescription]:
    """Return the description of these policies of a run, or else of each that it has saved."""
    policies = {}
    for name in names or run.policy_names():
        try:
            policies[name] = PolicyDescription.model_validate(run.policy(name).read_description())
        except ValidationError:
            raise DamagedError(
                run.policy(name).storage.root, "its description is not valid"
            ) from None
    return policies


class WarmStart:
    """An earlier run's weights, critics and reward models, read once. Optimisers start afresh."""

    def __init__(self, phase: Phase, run: RunFolder) -> None:
        self._phase = phase
        self._init = init_of(phase)
        self.run = run
        # About the policies that have been given their weights so far.
        self.warnings: list[str] = []
        saved = weights.only(weights.find(run.path, self._init.weights))
        self._which = f"the {saved.which} weights"
        self._old = stored_policies(run, saved.policy_names())
        self._weights = {name: saved.read(name).arrays for name in self._old}
        self.checksum = weights_record(self._weights, {})["checksum"]
        described = [each.model_dump() for each in self._old.values()]
        admitting.admit_policies(run, described, prefers_live=True)
        for name, description in self._old.items():
            if problem := changed_layers(description, self._weights[name]):
                raise InputError(phase.problem("init_from", f"{problem} Restore its code."))
        # Fresh critics would soon undo a trained actor. Only checkpoints have the old ones.
        if saved.checkpoint is None:
            remote.fetch(run.path / "checkpoints", without=[EXPERIENCE])
            checkpoint, damage = run.checkpoints.latest()
        else:
            checkpoint, damage = run.checkpoints.load(name_of(saved.checkpoint)), []
            self._which = f"the weights at {saved.checkpoint:,} env steps"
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
        sources = pair_policies(self._phase.spec, self._old, new)
        try:
            fitted = fit(self._phase, self._old, new, sources)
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
                problem = unknown_source(source, self._old)
                raise InputError(self._phase.problem("init_from.policies", problem))
        spec = self._phase.spec
        sources = pair_policies(spec, self._old, expected)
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
            name: source
            for name, source in sources.items()
            if not (new[name].too_small_image() or new[name].why_no_cells())
        }
        fit(self._phase, self._old, new, buildable)

    def _states(
        self, fitted: Mapping[str, WeightSource], new: Policies
    ) -> tuple[dict[str, PolicyState], str]:
        states = {}
        by_start: dict[str, list[str]] = {}
        for name, origin in fitted.items():
            arrays = self._weights[origin.source].items()
            kept = {key: array for key, array in arrays if key not in origin.skipped}
            aux_modules = {} if origin.skipped else self._aux_modules.get(origin.source, {})
            rewards = self._rewards.get(origin.source, {})
            states[name] = PolicyState(kept, aux_modules=aux_modules, rewards=rewards)
            skipped = f", except {', '.join(sorted(origin.skipped))}" if origin.skipped else ""
            start = f"from {self._which} of {origin.source}{skipped}"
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
        return states, f"From {self.run.path}: {'; '.join(clauses)}."
