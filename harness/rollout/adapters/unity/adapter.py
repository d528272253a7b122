"""Plays one Unity player, in whose scene many episodes run at once."""

import dataclasses
from collections.abc import Collection
from time import perf_counter
from typing import Any

from envs.description import AgentId
from envs.references import resolve
from envs.seeding import derive_seed
from envs.unity.errors import PlayerError, UnityError
from envs.unity.scene import Entry, Scene
from envs.unity.settings import Settings
from harness.errors import RunError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.rollout.adapters.one_by_one import EnvAdapter
from harness.rollout.adapters.unity.behaviours import BehaviourMapper
from harness.rollout.adapters.unity.episodes import EpisodeTracker, as_step
from harness.rollout.episode import Episode
from harness.rollout.stage import Stage
from harness.spec.blocks.environment import UnitySpec
from harness.spec.variables import value_of

_EXCHANGES_BEFORE_NAME_CHECK = 2000


class UnityAdapter(EnvAdapter):
    """Exchanges actions and observations with one Unity player, or with the Editor."""

    def __init__(self, stage: Stage, index: int, spec: UnitySpec) -> None:
        super().__init__(stage, index)
        self._spec = spec
        self._tracker = EpisodeTracker()
        # The game pauses with these until a new behaviour has its policy.
        self._waiting_entries: list[Entry] | None = None
        self._env_settings: EnvSettings | None = None
        # The parameters that are fixed values, for the episodes' records.
        self._constants: dict[str, Any] = {}
        self._exchanges = 0
        self._began_at = 0.0
        self._has_trained_agents = False

    @property
    def episodes(self) -> Collection[Episode]:
        return self._tracker.episodes

    def open(self) -> None:
        """Start the player, or listen for the Editor."""
        try:
            channels = [resolve(reference)() for reference in self._spec.side_channels]
            self.env = Scene(self._settings(), channels)
        except UnityError as error:
            raise RunError(str(error)) from None
        self.env.connection.on_wait = self._check_for_stop
        self._mapper = BehaviourMapper(self._stage, self._spec)
        self._env_settings = None
        if self._spec.path is None:
            self._stage.notes.append(
                f"Listening on port {self.env.connection.port}. Press Play in the Unity Editor."
            )
        self._announce_env({})

    def prepare(self) -> bool:
        """Reset the scene, or go on with the entries that were waiting for a new policy."""
        if self._waiting_entries is not None:
            self._process(self._waiting_entries)
            return True
        if self.env is None:
            self.open()
        try:
            with self._stage.stopwatch.timing("reset"):
                self._send_parameters()
                entries = self.env.reset()
        except UnityError as error:
            self._handle_error(error)
            return True
        self.env.decoding_seconds = 0.0
        self._began_at = perf_counter()
        self._process(entries)
        return True

    def send(self) -> None:
        start = perf_counter()
        actions: dict[AgentId, Any] = {}
        for episode in self._tracker.episodes:
            actions |= episode.actions
        try:
            self._send_parameters()
            self.env.send(actions)
        except UnityError as error:
            raise RunError(str(error)) from None
        self._stage.stopwatch.seconds["simulator"] += perf_counter() - start

    def receive(self) -> bool:
        start = perf_counter()
        try:
            entries = self.env.receive()
        except UnityError as error:
            self._handle_error(error)
            return False
        decoding = self.env.decoding_seconds
        self.env.decoding_seconds = 0.0
        seconds = self._stage.stopwatch.seconds
        seconds["simulator"] += perf_counter() - start - decoding
        seconds["decoding"] += decoding
        self._exchanges += 1
        if not self._has_trained_agents and self._exchanges > _EXCHANGES_BEFORE_NAME_CHECK:
            self._mapper.require_trained_behaviour(perf_counter() - self._began_at)
        self._process(entries)
        return True

    def forget_episodes(self) -> None:
        self._tracker = EpisodeTracker()
        self._waiting_entries = None
        self.is_ready = False

    def hang_up(self) -> None:
        if self.env is not None:
            self.env.connection.hang_up()

    def _process(self, entries: list[Entry]) -> None:
        """Pass one exchange's entries to their episodes.

        If a behaviour has no policy yet, keep the entries for `prepare` instead.
        """
        scene, mapper = self.env, self._mapper
        self._stage.statistics.take_from(scene.channels.statistics)
        while scene.notes:
            self._stage.notes.append(scene.notes.pop(0))
        is_mapped = len(mapper.seen) == len(scene.behaviours)
        self.is_ready = is_mapped or mapper.map_to_policies(scene.behaviours.values())
        self._waiting_entries = None if self.is_ready else entries
        if not self.is_ready:
            return
        trained = [entry for entry in entries if entry.behaviour.full_name in mapper.slots]
        if trained and not self._has_trained_agents:
            self._has_trained_agents = True
            mapper.note_unused_settings(trained)
        for episode, own in self._tracker.by_episode(trained, self._new_episode).items():
            self._take_entries(episode, own)

    def _new_episode(self) -> Episode:
        episode = self._stage.new_episode(self._index)
        assert episode is not None, "A scene cannot rest."
        episode.parameters, episode.max_length = self._constants, None
        # Its first entries have rewards, so they count as the step that makes its length 0.
        episode.length = -1
        return episode

    def _take_entries(self, episode: Episode, entries: list[Entry]) -> None:
        """Begin or advance one episode with its entries, after seating new agents."""
        is_new = not episode.seats
        if new := [entry for entry in entries if entry.agent not in episode.seats]:
            slots = [self._mapper.slots[entry.behaviour.full_name] for entry in new]
            # `min_learners` holds for groups only: a lone agent could otherwise never be a guest.
            players = self._stage.casting.cast(episode, slots, is_new and bool(entries[0].group))
            self._seat(episode, {e.agent: player for e, player in zip(new, players, strict=True)})
        step = as_step(entries, is_over=episode not in self._tracker.episodes)
        if is_new:
            observations, rewards, _, _, infos = step
            self._begin(episode, observations, infos)
            self._pay(episode, rewards, infos)
        else:
            self._advance(episode, step)

    def _send_parameters(self) -> None:
        """Give the game the environment parameters, whenever there are new settings."""
        if (env_settings := self._stage.env_settings) is not self._env_settings:
            self._env_settings = env_settings
            given = {
                k: each.model_dump(exclude_none=True) for k, each in env_settings.parameters.items()
            }
            self.env.channels.set_parameters(given)
            self._constants = {
                k: value for k, value in given.items() if not isinstance(value, dict)
            }

    def _handle_error(self, error: UnityError) -> None:
        """Drop a player that has crashed, or end the run.

        A player that has never played will not do better the next time, so it is not restarted.
        """
        has_played = self._has_trained_agents or self._exchanges > 0
        if not (has_played and isinstance(error, PlayerError)):
            raise RunError(str(error)) from None
        self._drop_game(error, str(error))

    def _check_for_stop(self) -> None:
        if self._stage.stop_requested():
            raise StopRequestedError

    def _player_seed(self) -> int:
        """Return the game's seed. A player that replaces a crashed one gets another."""
        casting = self._stage.casting
        seed, played = casting.seeds[self._index], casting.counts[self._index]
        return derive_seed(seed, "player", played) if played else derive_seed(seed, "player")

    def _settings(self) -> Settings:
        stage = self._stage
        number = (stage.runner_index - 1) * stage.count + self._index
        return player_settings(self._spec, number, self._player_seed(), stage.game.log_folder)


def player_settings(spec: UnitySpec, number: int, seed: int, log_folder: str | None) -> Settings:
    """Return a player's settings. Its number among all players, from 0, sets its port and log."""
    shared = Settings.__annotations__.keys() & UnitySpec.model_fields.keys()
    build_port = None if spec.base_port is None else spec.base_port + number
    return dataclasses.replace(
        Settings(**{name: getattr(spec, name) for name in shared}),
        port=spec.editor_port if spec.path is None else build_port,
        args=value_of(spec.args),
        seed=seed,
        no_graphics=spec.no_graphics or (spec.no_graphics_monitor and number > 0),
        log_folder=log_folder,
        log_name=f"player-{number + 1}",
    )
