"""Starts a run's policies from the checkpoints of `mlagents-learn`."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from envs.errors import suggest
from harness.data.plan import Plan
from harness.errors import InputError, RunError, refuse
from harness.importing.results import MlAgentsResults
from harness.metrics.counters import Counters
from harness.metrics.records import RunStateData
from harness.planning.pairing import pair_policies
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.draft import Setting
from harness.spec.model import InitSpec
from harness.spec.patterns import first_match
from harness.spec.problems import AS_KEY, located
from harness.spec.quantities import as_name, show
from harness.spec.resolving import Phase
from harness.spec.yaml_text import dotted
from harness.store.checkpoints import PolicyState
from harness.text import shell_command

if TYPE_CHECKING:
    from harness.importing.checkpoint import MlAgentsCheckpoint


def is_mlagents_start(init: InitSpec | None) -> bool:
    """Return whether `init_from` names anything that `mlagents-learn` has trained."""
    if init is None:
        return False
    return bool(init.checkpoints or (init.run and MlAgentsResults(Path(init.run)).checkpoints()))


class MlAgentsStart:
    """The checkpoints in a phase's `init_from`. Each is converted when its behaviour appears."""

    def __init__(self, phase: Phase) -> None:
        """Read the checkpoints, or raise `InputError`."""
        assert phase.spec.init_from is not None
        self._phase = phase
        init = self._init = phase.spec.init_from
        if not phase.spec.env.has_late_spaces:
            text = "ML-Agents' checkpoints are for Unity games, and this experiment's is not one."
            raise InputError(phase.problem("init_from", text))
        if init.weights != "latest" or init.partial:
            text = "ML-Agents' checkpoints have no other weights, and are loaded only whole."
            raise InputError(phase.problem("init_from", f"{text} Leave out weights and partial."))
        if phase.spec.policies.sharing == "by_team":
            text = "ML-Agents has one network for all of a behaviour's teams. Use by_role."
            raise InputError(phase.problem("policies.sharing", text))
        self._results = MlAgentsResults(Path(init.run)) if init.run else None
        files = self._results.checkpoints() if self._results else {}
        if self._results and not files:
            text = f"{init.run} has no checkpoint of ML-Agents, and the two kinds do not mix."
            raise InputError(phase.problem("init_from.run", text))
        self._of_run = {as_name(name): self._read(file, ("run",)) for name, file in files.items()}
        self._named = {
            pattern: self._read(Path(path), ("checkpoints", pattern))
            for pattern, path in (init.checkpoints or {}).items()
        }
        # The names or patterns of the policies, as far as they are known before the game runs.
        expected = kind_of(phase.spec.env).expected_policies(Plan(phase.spec, {}, {}))
        self._policies = expected or list({**self._named, **self._of_run})

    def encoder_settings(self) -> Iterator[Setting]:
        """Yield the keys that give the policies the encoders of their checkpoints."""
        for name in self._policies:
            checkpoint = self._checkpoint_for(name)
            keys = checkpoint.network_keys() if checkpoint else {}
            if "encoder" not in keys:
                continue
            given = self._phase.spec.network_for(name).encoder_args or {}
            keys["encoder_args"] |= {"goals": given["goals"]} if "goals" in given else {}
            chosen = ["encoder", "encoder_args", "normalize"]
            if not keys["hidden"]:
                chosen.append("hidden")
            for key in chosen:
                path = ("policies", "overrides", name, "network", key)
                yield Setting(path, keys[key], "the checkpoint")

    def check_networks(self) -> None:
        """Refuse networks and algorithms that are not those of their checkpoints."""
        spec = self._phase.spec
        policies = self._policies
        problems = []
        if self._of_run and not any(map(self._checkpoint_for, policies)):
            problems.append(
                f"{self._init.run} has no behaviour '{policies[0]}'. "
                f"{suggest(policies[0], self._of_run)} init_from.policies can pair other names."
            )
        for name in policies:
            if (checkpoint := self._checkpoint_for(name)) is None:
                continue
            network, style = spec.network_for(name), spec.algorithm_for(name).needs.policy_style
            problems += [
                f"{checkpoint.path} has network.{key} {show(value)}, but {name} has "
                f"{show(getattr(network, key))}. Use the network_settings that it was trained with."
                for key, value in checkpoint.network_keys().items()
                if key != "encoder_args" and getattr(network, key) != value
            ]
            if style != checkpoint.style and (checkpoint.continuous or style == "greedy"):
                wanted = "sac" if checkpoint.style == "squashed" else "ppo or poca"
                problems.append(f"the actions of {checkpoint.path} need {wanted}. Train with that.")
        # A behaviour that has finished plays on while any other learns.
        steps = {name: own.steps for name in policies if (own := self._checkpoint_for(name))}
        budgets = {name: spec.stop.budget_of(name) or math.inf for name in steps}
        if self._keeps_steps and all(steps[name] >= budgets[name] for name in steps):
            problems += [
                f"{name} has had {steps[name]:,} agent steps, and its budget is "
                f"{budgets[name]:,}. Raise max_steps to go on."
                for name in steps
            ]
        refuse([self._phase.problem("init_from", problem) for problem in problems])

    def progress(self) -> RunStateData | None:
        """Return the steps, lessons and ratings to go on with, if `init_from.progress` is set."""
        if not (self._init.progress and self._results):
            return None
        spec = self._phase.spec
        lessons = self._results.status("lesson_num")
        progress: RunStateData = {"curricula": {}}
        for name, own in spec.curricula().items():
            index = min(max(int(lessons.get(name, 0)), 0), len(own) - 1)
            progress["curricula"][name] = {"lesson": own[index].name}
        if not self._keeps_steps:
            return progress
        ratings = {as_name(name): elo for name, elo in self._results.status("elo").items()}
        sources = pair_policies(spec, self._of_run, self._policies)
        steps = {n: self._of_run[own].steps for n, own in sources.items() if own in self._of_run}
        progress["counters"] = Counters(
            agent_steps=sum(steps.values()), policy_agent_steps=steps
        ).to_data()
        progress["league"] = {
            "standings": {
                name: {"elo": ratings[own], "pool": []}
                for name, own in sources.items()
                if own in ratings and spec.plays_itself(name)
            }
        }
        return progress

    def __call__(self, name: str, description: PolicyDescription) -> tuple[PolicyState | None, str]:
        """Return a policy's first state, or None if it starts afresh, and a line that says so."""
        from harness.importing.weights import convert

        if (checkpoint := self._checkpoint_for(name)) is None:
            return None, f"{name} has no checkpoint, so it starts afresh."
        try:
            state, has_critic = convert(
                checkpoint, description, self._phase.spec.algorithm_for(name)
            )
        except InputError as error:
            raise RunError(f"{error} Use the build that it was trained on.") from None
        critic = "" if has_critic else ", but its critic has other layers and starts afresh"
        return state, f"{name} starts from {checkpoint.path}, at step {checkpoint.steps:,}{critic}."

    @property
    def _keeps_steps(self) -> bool:
        return bool(self._init.progress) and not self._phase.spec.inference

    def _checkpoint_for(self, policy: str) -> "MlAgentsCheckpoint | None":
        of_run: Mapping[str, MlAgentsCheckpoint] = self._of_run
        source = pair_policies(self._phase.spec, of_run, [policy]).get(policy, "")
        return first_match(self._named, policy) or of_run.get(source)

    def _read(self, path: Path, key: tuple[str, ...]) -> "MlAgentsCheckpoint":
        from harness.importing.checkpoint import MlAgentsCheckpoint  # It imports torch.

        draft, place = self._phase.draft, ("init_from", *key)
        try:
            if not (found := MlAgentsResults(path).checkpoints()):
                _, _, written = draft.origin(place).partition(AS_KEY)
                raise InputError(
                    f"there is no checkpoint at {path}. Correct the path, or to start afresh, add "
                    f"{shell_command(['--set', f'{written or dotted(place)}=null'])}."
                )
            return MlAgentsCheckpoint(next(iter(found.values())))
        except InputError as error:
            raise InputError(located(draft, place, str(error))) from None
