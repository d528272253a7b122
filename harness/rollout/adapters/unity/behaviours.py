"""Gives each of a Unity game's behaviours its policy, as the game reports them."""

import difflib
from collections.abc import Iterable

from envs.errors import suggest
from envs.unity.behaviours import Behaviour
from envs.unity.scene import Entry
from harness.errors import InputError, RunError
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.policy.description import PolicyDescription
from harness.policy.user_network import with_traits
from harness.rollout.adapters.unity.names import policy_for_behaviour
from harness.rollout.episode import Slot
from harness.rollout.stage import Stage
from harness.spec.blocks.environment import UnitySpec
from harness.spec.patterns import matching


class BehaviourMapper:
    """Keeps the behaviours that one player has reported, and the `Slot` of each trained one."""

    def __init__(self, stage: Stage, env: UnitySpec) -> None:
        # By full name. Only behaviours that are trained have a slot.
        self.seen: dict[str, Behaviour] = {}
        self.slots: dict[str, Slot] = {}
        self._stage = stage
        self._env = env

    def map_to_policies(self, behaviours: Iterable[Behaviour]) -> bool:
        """Map each new behaviour to its policy, and return whether all are mapped.

        The casting may not have a behaviour's policy yet. Call again once it does.
        """
        outcomes = [
            self._map_to_policy(each) for each in behaviours if each.full_name not in self.seen
        ]
        return all(outcomes)

    def require_trained_behaviour(self, seconds: float) -> None:
        """Raise if the game has reported no trained behaviour in `seconds`, and is unlikely to."""
        env = self._env
        shown = sorted({each.name for each in self.seen.values()})
        hint = suggest(env.behaviours[0], shown)
        if not self._stage.casting.has_policies and (
            seconds > env.timeout or _is_a_typo(env.behaviours, shown)
        ):
            raise RunError(
                f"The game has shown only {', '.join(shown)}, and nothing that the spec trains "
                f"({', '.join(env.behaviours)}). {hint} The name must be the agent's Behavior "
                "Name. If that agent appears late, raise --timeout-wait."
            )

    def note_unused_settings(self, entries: Iterable[Entry]) -> None:
        """Add a note for each setting that has no effect on the agents of the first decisions."""
        spec = self._stage.game.spec
        names = [slot.name for slot in self.slots.values()]
        patterns = spec.population.slots if spec.population else []
        for pattern in patterns:
            if not matching(pattern, names):
                note = f"population.slots has '{pattern}', which the game has not shown so far."
                self._stage.notes.append(note)
        env_settings = env_settings_at(spec, {}, Counters())
        for slot in {self.slots[entry.behaviour.full_name] for entry in entries if not entry.group}:
            shaping = env_settings.shaping_for(slot.policy)
            if shaping.is_social or spec.algorithm_for(slot.policy).needs.team_batches:
                self._stage.notes.append(
                    f"Agents of {slot.name} are in no group, so they have no teammates for a "
                    "central critic or social preferences. A SimpleMultiAgentGroup makes one."
                )

    def _map_to_policy(self, behaviour: Behaviour) -> bool:
        stage = self._stage
        title = f"The behaviour {behaviour.full_name} ({behaviour.describe()})"
        policy = policy_for_behaviour(
            self._env, stage.game.spec.policies, behaviour.name, behaviour.team
        )
        slot = Slot(behaviour.name, str(policy), str(behaviour.team))
        if policy is None:
            reason = "the spec does not name it"
        elif (description := self._describe(behaviour, policy)) is None:
            policy = None
            reason = "it observes nothing, or has no actions"
        elif (known := stage.casting.meet(slot, description)) is None:
            return False
        elif not description.has_spaces_of(known):
            raise RunError(
                f"{title} does not have the sensors and actions of its policy, {policy}. If the "
                "game has changed, start a new run. If two behaviours share that policy, part "
                "them with policies.sharing: by_role or by_team."
            )
        self.seen[behaviour.full_name] = behaviour
        if policy is not None:
            self.slots[behaviour.full_name] = slot
        stage.notes.append(
            f"{title} is played by the policy {policy}."
            if policy
            else f"{title} is not trained, as {reason}. Its actions are zeros."
        )
        return True

    def _describe(self, behaviour: Behaviour, policy: str) -> PolicyDescription | None:
        """Return the description of a policy for this behaviour, or None for an empty space."""
        spec = self._stage.game.spec
        try:
            description = PolicyDescription.for_spaces(
                spec.network_for(policy),
                behaviour.observation_space,
                behaviour.action_space,
                is_for_unity=True,
                style=spec.algorithm_for(policy).needs.policy_style,
            )
        except ValueError:
            return None
        if description.network.module:
            try:
                description = with_traits(description)
            except InputError as error:
                raise RunError(f"network.module: {error}") from None
        if description.traits.has_messages:
            raise RunError(
                f"{description.network.module} has messages, but Unity runs a model without "
                "telling it who are teammates. Send messages through the game's sensors instead."
            )
        if problem := description.mismatch(spec.algorithm_for(policy)):
            raise RunError(f"The behaviour {behaviour.name} cannot be trained: {problem}")
        if problem := description.why_no_cells():
            raise RunError(f"In the behaviour {behaviour.name}, network.cells: {problem}")
        if image := description.too_small_image():
            raise RunError(
                f"{behaviour.name} has a picture of {image.shape[0]}×{image.shape[1]} pixels, too "
                "small for its conv layers. Use vis_encode_type match3 or fully_connected, or "
                "smaller kernels in network.conv."
            )
        return description


def _is_a_typo(named: list[str], shown: list[str]) -> bool:
    """Return whether each name is within a letter or so of one that the game has reported.

    Such a name is not worth a long wait.
    """
    lowered = [name.lower() for name in shown]
    return all(difflib.get_close_matches(name.lower(), lowered, cutoff=0.75) for name in named)
