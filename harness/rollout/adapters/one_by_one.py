"""Plays games that speak in dicts by agent. Their agents may take turns, and come and go."""

import math
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from envs.description import STEPS_OUT_OF_PLAY, AgentId
from harness.data.user_state import decode_state, encode_state
from harness.rollout.adapters.adapter import Adapter
from harness.rollout.episode import AgentDict, Episode, Player, Step
from harness.rollout.seats import Group
from harness.rollout.stage import Stage


class EnvAdapter(ABC):
    """Plays one game. It follows RLlib: an agent that has an observation and is not done acts next.

    `prepare` is called until `is_ready`. Each episode's `actions` are then filled, for `send` and
    `receive`. A step has these two halves so that games in other processes can run side by side.

    A subclass passes what its game returns to `_begin` and `_advance`, and its exceptions to
    `_drop_game`. The next `prepare` then makes the game anew. `MultiAgentEnvAdapter` is an example.
    """

    def __init__(self, stage: Stage, index: int) -> None:
        # The game, as users' callbacks receive it. It needs a `close` method.
        self.env: Any = None
        # Whether its episodes wait for their decisions.
        self.is_ready = False
        # The game's present global state, if that is asked for.
        self.global_state: np.ndarray | None = None
        self._stage = stage
        self._index = index

    @property
    @abstractmethod
    def episodes(self) -> Collection[Episode]:
        """The episodes in progress."""

    @abstractmethod
    def prepare(self) -> bool:
        """Bring the game to its first decisions. Return false if it is to rest."""

    @abstractmethod
    def receive(self) -> bool:
        """Finish a step. Return false if the game broke."""

    @abstractmethod
    def forget_episodes(self) -> None:
        """Forget the episodes in progress, and set `is_ready` to false."""

    def open(self) -> None:
        """Start what is slow to start, without waiting for it."""

    def act_for_bots(self) -> None:
        """Write the bots' actions into their seats."""

    def send(self) -> None:
        """Pass on the episodes' actions, without waiting."""

    def save(self) -> dict[str, Any] | None:
        """Return the game and its episode's progress, or None if they cannot be saved."""
        return None

    def restore(self, saved: dict[str, Any], episode: Episode | None) -> None:
        """Go on from a result of `save`, with an episode that has only `players`."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Drop the episodes in progress."""
        self._stage.news.dropped += self.episodes
        self.forget_episodes()

    def hang_up(self) -> None:
        """Ask the game to end, without waiting."""

    def close(self) -> None:
        """Close the game, if there is one. An exception from it is only printed."""
        env, self.env = self.env, None
        try:
            if env is not None:
                env.close()
        except Exception:
            traceback.print_exc()

    def _announce_env(self, env_args: dict[str, Any]) -> None:
        """Tell the listeners that `env` has been made from these arguments."""
        for listener in self._stage.listeners:
            listener.on_env_created(self._index, self.env, env_args)

    def _seat(self, episode: Episode, players: Mapping[AgentId, Player]) -> None:
        """Give new agents their seats."""
        for agent, player in players.items():
            self._stage.seats.add(episode, agent, player)

    def _begin(self, episode: Episode, observations: AgentDict, infos: AgentDict) -> None:
        """Take in the first observations of an episode, whose agents have their seats."""
        episode.deciding = dict(observations)
        episode.result = observations, infos
        self._observe(episode, observations)
        self._stage.news.begun.append(episode)

    def _advance(self, episode: Episode, step: Step) -> None:
        """Take in one step: seat newcomers, pay the agents, and note those that end."""
        observations, rewards, terminated, truncated, infos = episode.result = step
        episode.last_actions, episode.actions = episode.actions, {}
        ended = bool(terminated["__all__"])
        episode.truncated = not ended and bool(truncated.get("__all__"))
        episode.is_over = ended or episode.truncated
        is_last = episode.is_over or episode.length + 1 == episode.max_length
        leaving = set()
        if any(terminated.values()) or any(truncated.values()):
            leaving = {a for flags in (terminated, truncated) for a in flags if flags[a]}
        if not is_last:
            episode.deciding = {a: seen for a, seen in observations.items() if a not in leaving}
        self._observe(episode, observations)
        self._pay(episode, rewards, infos)
        if not (leaving or is_last):
            return
        stage = self._stage
        for agent, info in infos.items():
            if isinstance(info, dict) and STEPS_OUT_OF_PLAY in info and agent in episode.seats:
                stage.seats.steps_out_of_play[episode.seats[agent]] = float(info[STEPS_OUT_OF_PLAY])
        for agent in [agent for agent in episode.tracks if is_last or agent in leaving]:
            del episode.tracks[agent]
            # The agent's flags take precedence over the episode's.
            is_final = bool(terminated.get(agent) or not truncated.get(agent))
            stage.news.leaving[episode.seats[agent]] = is_final and (agent in leaving or ended)
        if is_last:
            episode.final_reward = float(sum(rewards.values()))
            stage.news.ended.append(episode)

    def _observe(self, episode: Episode, observations: AgentDict) -> None:
        """Bring those who decide into play, and write the observations of all who are in play."""
        seats = self._stage.seats
        for agent in episode.deciding:
            if agent not in episode.tracks:
                self._seat_of(episode, agent)
                seats.join(episode, agent)
        for agent, observation in observations.items():
            if agent in episode.tracks:
                seat = episode.seats[agent]
                seats.behaviours[seat].observe(seat, observation)

    def _pay(self, episode: Episode, rewards: AgentDict, infos: AgentDict) -> None:
        """Write the rewards and events of a step."""
        seats = self._stage.seats
        counted = [
            (episode.seats[agent], info["events"])
            for agent, info in infos.items()
            if info and isinstance(info, dict) and "events" in info and agent in episode.seats
        ]
        for seat, counts in counted:
            for name, count in counts.items():
                column = seats.event_column(name)
                seats.events[seat, column] = count
                seats.has_event[seat, column] = True
        for agent, reward in rewards.items():
            if reward:
                if not math.isfinite(reward):
                    raise ValueError(f"the environment gave {agent!r} a reward of {reward}")
                seat = self._seat_of(episode, agent)
                seats.rewards[seat] = reward
        for seat in episode.seats.values():
            seats.has_stepped[seat] = True
        self._stage.news.stepped.append(episode)

    def _seat_of(self, episode: Episode, agent: AgentId) -> int:
        """Return an agent's seat. A new agent is first given a player."""
        if agent not in episode.seats:
            self._seat(episode, self._stage.cast(episode, [agent], False))
        return episode.seats[agent]

    def _drop_game(self, error: BaseException, cause: str | None = None) -> None:
        """Close a game that has raised `error`, and drop its episodes."""
        self._stage.crash(error, self.episodes, cause)
        self.abandon()
        self.close()


class OneByOne(Adapter):
    """Plays a stage's games, each through its own adapter."""

    def __init__(self, stage: Stage, adapters: list[EnvAdapter]) -> None:
        self._stage = stage
        self.adapters = adapters

    @property
    def episodes(self) -> list[Episode]:
        return [episode for adapter in self.adapters for episode in adapter.episodes]

    def open(self) -> None:
        for adapter in self.adapters:
            adapter.open()

    def prepare(self) -> bool:
        for adapter in self.adapters:
            if not adapter.is_ready:
                self._clear()
                if adapter.prepare():
                    return False
        return True

    def deciding(self, games: int) -> Sequence[int]:
        episodes = (episode for adapter in self.adapters[:games] for episode in adapter.episodes)
        return tuple([episode.seats[agent] for episode in episodes for agent in episode.deciding])

    def act_for_bots(self, games: int) -> None:
        for adapter in self.adapters[:games]:
            adapter.act_for_bots()

    def advance(self, games: int, groups: Sequence[Group]) -> Sequence[int]:
        ready = {game: each for game, each in enumerate(self.adapters[:games]) if each.is_ready}
        actions: dict[int, Any] = {}
        for group in groups:
            rows = group.behaviour.columns["action"]
            for actor, own in group.by_actor.items():
                decoded = actor.codec.decode(rows[own])
                actions.update(zip(group.numbers_by_actor[actor], decoded, strict=True))
        for adapter in ready.values():
            for episode in adapter.episodes:
                # In Unity, an episode that is not deciding may still wait for its step.
                for agent in episode.deciding:
                    episode.actions[agent] = actions[episode.seats[agent]]
                episode.deciding = {}
            adapter.send()
        self._clear()
        return [game for game, adapter in ready.items() if adapter.receive()]

    def last_step(self, episode: Episode) -> tuple[AgentDict, AgentDict]:
        return episode.result[0], episode.result[-1]

    def described(self, game: int) -> Any:
        return self.env_of(game)

    def global_states(self, games: np.ndarray) -> np.ndarray:
        return np.array([self.adapters[game].global_state for game in games])

    def picture(self, game: int) -> Any:
        return self.env_of(game).render()

    def env_of(self, game: int) -> Any:
        """Return a game as users' callbacks receive it."""
        return self.adapters[game].env

    def build_ahead(self, game: int, seed: int) -> bool:
        """Call the game's `build_ahead(seed)`, which it has if `EnvKind.can_build_ahead` is set."""
        return (env := self.env_of(game)) is not None and bool(env.build_ahead(seed))

    def save(self) -> Any:
        games = [adapter.save() for adapter in self.adapters]
        if None in games:
            return None
        # This copies them, and refuses at once what a checkpoint could not hold.
        return decode_state(encode_state({"games": games}, "the game"))["games"]

    def restore(self, saved: Any, episodes: Mapping[int, Episode]) -> Iterator[None]:
        for game, own in enumerate(saved):
            self.adapters[game].restore(own, episodes.get(game))
            yield

    def abandon(self) -> None:
        for adapter in self.adapters:
            adapter.abandon()

    def close(self) -> None:
        # All are asked first, so that they shut down side by side.
        for adapter in self.adapters:
            adapter.hang_up()
        for adapter in self.adapters:
            adapter.close()

    def _clear(self) -> None:
        """Empty the seats of what the last step gave them."""
        seats = self._stage.seats
        seats.has_stepped.fill(False)
        seats.rewards.fill(0)
        seats.events.fill(0)
