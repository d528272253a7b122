"""Plays one Unity player, in whose scene many episodes run at once."""

import dataclasses
from collections.abc import Collection
from time import perf_counter
from typing import Any

from envs.references import resolve
from envs.seeding import derive_seed
from envs.unity.errors import PlayerError, UnityError
from envs.unity.scene import Entry, Scene
from envs.unity.settings import Settings
from harness.errors import RunError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.adapters.unity.behaviours import BehaviourMapper
from harness.rollout.adapters.unity.episodes import EpisodeTracker, as_step
from harness.rollout.episode import Episode
from harness.spec.environment import UnitySpec

_EXCHANGES_TO_SHOW_A_BEHAVIOUR = 2000


class UnityAdapter(EnvAdapter):
    def __init__(self, context: RunnerContext, index: int, seed: int, spec: UnitySpec) -> None:
        super().__init__(context, index, seed)
        self._spec = spec
        self._tracker = EpisodeTracker()
        # The game stands still with these while the trial makes a policy for a new behaviour.
        self._held: list[Entry] | None = None
        self._env_settings: EnvSettings | None = None
        self._constants: dict[str, Any] = {}
        self._exchanges = 0
        self._began_at = 0.0
        self._has_trained_agents = False

    @property
    def episodes(self) -> Collection[Episode]:
        return self._tracker.episodes

    def open(self) -> None:
        try:
            channels = [resolve(reference)() for reference in self._spec.side_channels]
            self.env = Scene(self._settings(), channels)
        except UnityError as error:
            raise RunError(str(error)) from None
        self.env.connection.on_wait = self._check_for_stop
        self._mapper, self._env_settings = BehaviourMapper(self._context, self._spec), None
        if self._spec.path is None:
            self._context.notes.append(
                f"Listening on port {self.env.connection.port}. Press Play in the Unity Editor."
            )
        self._announce_env({})

    def prepare(self, env_settings: EnvSettings) -> list[Episode]:
        if self._held is not None:
            return self._take_in(self._held, env_settings)
        if self.env is None:
            self.open()
        try:
            with self._context.stopwatch.timing("reset"):
                self._follow(env_settings)
                entries = self.env.reset()
        except UnityError as error:
            self._lose(error)
            return []
        self.env.decoding_seconds, self._began_at = 0.0, perf_counter()
        return self._take_in(entries, env_settings)

    def send(self, env_settings: EnvSettings) -> None:
        start = perf_counter()
        actions: dict[Any, Any] = {}
        for episode in self._tracker.episodes:
            actions |= episode.actions
        try:
            self._follow(env_settings)
            self.env.send(actions)
        except UnityError as error:
            raise RunError(str(error)) from None
        self._context.stopwatch.seconds["simulator"] += perf_counter() - start

    def receive(self, env_settings: EnvSettings) -> list[Episode] | None:
        start, seconds = perf_counter(), self._context.stopwatch.seconds
        try:
            entries = self.env.receive()
        except UnityError as error:
            self._lose(error)
            return None
        decoding, self.env.decoding_seconds = self.env.decoding_seconds, 0.0
        seconds["simulator"] += perf_counter() - start - decoding
        seconds["decoding"] += decoding
        self._exchanges += 1
        if not self._has_trained_agents and self._exchanges > _EXCHANGES_TO_SHOW_A_BEHAVIOUR:
            self._mapper.check_for_trained(perf_counter() - self._began_at)
        return self._take_in(entries, env_settings)

    def abandon_episodes(self) -> None:
        self._tracker, self._held, self.is_ready = EpisodeTracker(), None, False

    def hang_up(self) -> None:
        if self.env is not None:
            self.env.connection.hang_up()

    def _take_in(self, entries: list[Entry], env_settings: EnvSettings) -> list[Episode]:
        scene, mapper = self.env, self._mapper
        self._context.game.take_from(scene.channels.statistics)
        while scene.notes:
            self._context.notes.append(scene.notes.pop(0))
        is_mapped = len(mapper.seen) == len(scene.behaviours)
        self.is_ready = is_mapped or mapper.map_to_policies(scene.behaviours.values())
        self._held = None if self.is_ready else entries
        if not self.is_ready:
            return []
        trained = [entry for entry in entries if entry.behaviour.full_name in mapper.slots]
        if trained and not self._has_trained_agents:
            self._has_trained_agents = True
            mapper.note_unused_settings(trained)
        by_episode = self._tracker.sort(
            trained, lambda: self._new_episode(env_settings, self._constants)
        )
        for episode, own in by_episode.items():
            self._advance(episode, own, env_settings)
        return [episode for episode in by_episode if episode.is_over]

    def _advance(self, episode: Episode, entries: list[Entry], env_settings: EnvSettings) -> None:
        is_new = not episode.agent_stats
        slots = self._mapper.slots
        if new := {
            e.agent: slots[e.behaviour.full_name]
            for e in entries
            if e.agent not in episode.agent_stats
        }:
            # An agent on its own has nobody to be a guest beside, but shares the scene with others.
            is_new_group = is_new and entries[0].group
            episode.assign_slots(new, self._context.plan.min_learners if is_new_group else 0)
        step = as_step(entries, is_over=episode not in self._tracker.episodes)
        if not is_new:
            episode.advance(step, env_settings)
            self._after_step(episode, step)
            return
        observations, rewards, _, _, infos = step
        episode.begin(observations)
        episode.add_rewards(observations, rewards, infos, env_settings)
        self._after_begin(episode, observations, infos)

    def _follow(self, env_settings: EnvSettings) -> None:
        if env_settings is not self._env_settings:
            self._env_settings = env_settings
            given = {
                k: each.model_dump(exclude_none=True) for k, each in env_settings.parameters.items()
            }
            self.env.channels.set_parameters(given)
            self._constants = {
                k: value for k, value in given.items() if not isinstance(value, dict)
            }

    def _lose(self, error: UnityError) -> None:
        """A player that has never played will not do better the next time."""
        has_played = self._has_trained_agents or self._exchanges > 0
        if not (has_played and isinstance(error, PlayerError)):
            raise RunError(str(error)) from None
        self._break(error, str(error))

    def _check_for_stop(self) -> None:
        if self._context.stop_requested():
            raise StopRequestedError

    def _settings(self) -> Settings:
        spec, plan = self._spec, self._context.plan
        number = (
            self._context.runner_index - 1
        ) * plan.spec.resources.envs_per_runner + self._index
        shared = Settings.__annotations__.keys() & UnitySpec.model_fields.keys()
        build_port = None if spec.base_port is None else spec.base_port + number
        return dataclasses.replace(
            Settings(**{name: getattr(spec, name) for name in shared}),
            port=spec.editor_port if spec.path is None else build_port,
            seed=derive_seed(self._seed, "player"),
            no_graphics=spec.no_graphics or (spec.no_graphics_monitor and number > 0),
            log_folder=plan.log_folder,
            log_name=f"player-{number + 1}",
        )
