"""What a trainer needs to know about an environment before it plays."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import gymnasium as gym

AgentId = Hashable

# The key of a Dict observation that says which actions are allowed, as in PettingZoo and RLlib.
# The event that counts the part of an agent's reward that its whole Unity group was given.
GROUP_REWARD = "group_reward"
ACTION_MASK = "action_mask"
# The parameters by which a factory may take the number of games in a batch.
BATCH_SIZES = ("games", "num_envs")
# The key of an agent's last info that says for how many env steps others had put it out of play.
STEPS_OUT_OF_PLAY = "steps_out_of_play"


@dataclass(frozen=True)
class EnvDescription:
    """An environment's agents with their spaces, roles and teams, and the names of its events."""

    observation_spaces: Mapping[AgentId, gym.Space]
    action_spaces: Mapping[AgentId, gym.Space]
    roles: Mapping[AgentId, str] = field(default_factory=dict)
    teams: Mapping[AgentId, str] = field(default_factory=dict)
    event_names: tuple[str, ...] = ()
    # Env steps that an episode usually lasts at the least. Only warnings rely on it.
    episode_length: int = 1
    # And on average, if it is known to be more than that.
    mean_episode_length: int | None = None
    # The shape of what the environment's `state()` returns. None if it has no global state, or if
    # none was asked for.
    global_state_shape: tuple[int, ...] | None = None
    # Which of several engines plays it, and a sentence if that is not the one that was hoped for.
    engine: str | None = None
    engine_note: str | None = None
    # The side of the tiles that its `Games` can give their image as, if they can.
    tile_side: int | None = None
    # Whether it is a user's simulator that plays as a `Batch`.
    is_batch: bool = False
    # The device of such a simulator's tensors, unless that is the CPU.
    batch_device: str | None = None
    # For each agent that only bots play: the names of those from which each episode draws one.
    bot_slots: Mapping[AgentId, tuple[str, ...]] = field(default_factory=dict)

    @property
    def agents(self) -> list[AgentId]:
        """The ids of the agents that the environment declares, in its order."""
        return list(self.observation_spaces)


def team_indices(teams: Mapping[AgentId, str]) -> dict[str | None, int]:
    """Return the index of each team. Agents without a team form the last one, whose key is None."""
    return {team: index for index, team in enumerate(dict.fromkeys([*teams.values(), None]))}
