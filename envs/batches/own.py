"""A user's own batch, which has the interface of `MeltingPotVectorEnv`."""

import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from envs.batches.arrays import Leaves, checked_array, checked_leaves, is_tensor, merged
from envs.batches.batch import Batch, BatchStep
from envs.description import AgentId, EnvDescription
from envs.errors import EnvSetupError
from envs.step_checks import BreachError

_FIELDS = ("observations", "rewards", "terminated", "truncated", "events", "final_observations")


class OwnBatch(Batch):
    """Its arrays are [games, players, ...], or with each agent's own spaces dicts by agent."""

    def __init__(self, inner: Any) -> None:
        for name in ("games", "players"):
            if not isinstance(count := getattr(inner, name, None), numbers.Integral) or count < 1:
                raise EnvSetupError(f"a batch's `{name}` must be their number, not {count!r}.")
        self._is_by_agent = getattr(inner, "observation_spaces", None) is not None
        seen, actions = self._spaces(inner, "observation"), self._spaces(inner, "action")
        if seen.keys() != actions.keys():
            raise EnvSetupError("`observation_spaces` and `action_spaces` name other agents.")
        roles = dict(zip(seen, getattr(inner, "roles", ()), strict=False))
        description = EnvDescription(
            observation_spaces=seen,
            action_spaces={agent: actions[agent] for agent in seen},
            roles=dict(getattr(inner, "agent_roles", roles)),
            teams=dict(getattr(inner, "agent_teams", {})),
            event_names=tuple(getattr(inner, "event_names", ())),
            episode_length=getattr(inner, "episode_length", 1),
        )
        super().__init__(inner, int(inner.games), description)
        self.state_space = getattr(inner, "state_space", None)

    @property
    def can_save(self) -> bool:
        return hasattr(self.inner, "save_game") and hasattr(self.inner, "restore_game")

    def reset(self, seed: int) -> list[Leaves]:
        self._note_device(observations := self.inner.reset(seed=seed))
        return self._observations(observations, "observations")

    def step(self, actions: list[Leaves]) -> BatchStep:
        step = _fields_of(self.inner.step(self._actions(actions)))
        final = observations = self._observations(step["observations"], "observations")
        terminated = self._flags(step["terminated"], "terminated")
        truncated = self._flags(step["truncated"], "truncated")
        if (ended := terminated | truncated).any():
            if step["final_observations"] is None:
                raise BreachError(
                    "a game has ended, but there are no final_observations. They are like the "
                    "observations, but such a game shows its last ones"
                )
            last = self._observations(step["final_observations"], "final_observations")
            final = merged(ended, last, observations)
        rewards = self._rewards(self._by_player(step["rewards"], (), "rewards"))
        events, names = step["events"], self.description.event_names
        if names:
            events = self._by_player(events, (len(names),), "events")
        elif events is not None and (isinstance(events, Mapping) or 0 not in np.shape(events)):
            raise BreachError("it has events, but no `event_names`")
        events = events if names else None
        return BatchStep(final, rewards, terminated, truncated, ended, observations, events)

    def states(self, are_final: bool) -> np.ndarray:
        assert self.state_space is not None
        name = "final_state" if are_final else "state"
        if not hasattr(self.inner, name):
            raise BreachError(f"it has a `state_space`, but no method {name}()")
        given = getattr(self.inner, name)()
        states = checked_leaves(given, self.state_space, (self.games,), f"{name}()")[()]
        is_pixels = self.state_space.dtype == np.uint8 and states.ndim == 4
        return states.astype(np.uint8 if is_pixels else np.float32)

    def render(self, game: int) -> Any:
        picture = self.inner.render(game)
        return picture.numpy(force=True) if is_tensor(picture) else np.asarray(picture)

    def _spaces(self, inner: Any, kind: str) -> dict[AgentId, gym.Space]:
        name = f"{kind}_spaces" if self._is_by_agent else f"{kind}_space"
        given: Any = getattr(inner, name, None)
        spaces = (
            given if self._is_by_agent else {f"player_{n}": given for n in range(inner.players)}
        )
        is_each = isinstance(spaces, Mapping) and len(spaces) == inner.players
        if not (is_each and all(isinstance(each, gym.Space) for each in spaces.values())):
            wanted = f"a dict with the Gymnasium spaces of its {inner.players} players"
            wanted = wanted if self._is_by_agent else "one player's Gymnasium space"
            raise EnvSetupError(f"a batch's `{name}` must be {wanted}, not {given!r:.80}.")
        return dict(spaces)

    def _observations(self, given: Any, name: str) -> list[Leaves]:
        if self._is_by_agent:
            return [
                checked_leaves(_of(agent, given, name), space, (self.games,), f"{name}[{agent!r}]")
                for agent, space in self.description.observation_spaces.items()
            ]
        players = len(self.observation_spaces)
        leaves = checked_leaves(given, self.observation_spaces[0], (self.games, players), name)
        return [{path: array[:, n] for path, array in leaves.items()} for n in range(players)]

    def _by_player(self, given: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
        """Return [games, players, *shape], from that or from a dict by agent."""
        agents = self.description.agents
        if not isinstance(given, Mapping):
            return checked_array(given, (self.games, len(agents), *shape), name)
        shape = self.games, *shape
        own = [checked_array(_of(a, given, name), shape, f"{name}[{a!r}]") for a in agents]
        return np.stack(own, 1)

    def _actions(self, actions: list[Leaves]) -> Any:
        if self._is_by_agent:
            each = map(self._in_games_form, self.action_spaces, actions)
            return dict(zip(self.description.agents, each, strict=True))
        leaves = {path: np.stack([own[path] for own in actions], 1) for path in actions[0]}
        return self._in_games_form(self.action_spaces[0], leaves)


def _of(agent: AgentId, given: Any, name: str) -> Any:
    if not isinstance(given, Mapping) or agent not in given:
        raise BreachError(f"there is no {name}[{agent!r}]. Return a dict with every agent")
    return given[agent]


def _fields_of(result: Any) -> dict[str, Any]:
    """Return the parts of a step by name. It may have them as attributes, and may lack events."""
    if hasattr(result, "observations"):
        return {name: getattr(result, name, None) for name in _FIELDS}
    if not isinstance(result, tuple | list) or len(result) not in (5, 6):
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise BreachError(f"it returned {got}. It must return ({', '.join(_FIELDS)})")
    values = result if len(result) == 6 else [*result[:4], None, result[4]]
    return dict(zip(_FIELDS, values, strict=True))
