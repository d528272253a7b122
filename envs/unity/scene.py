"""A running game as a stream of agents' decisions and endings. The scene itself never ends."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from envs.unity import schema
from envs.unity.behaviours import Behaviour
from envs.unity.blank_cameras import EXCHANGES_TO_JUDGE, CameraWatch
from envs.unity.connection import Connection
from envs.unity.errors import MalformedError
from envs.unity.settings import Settings
from envs.unity.side_channels import Channels, SideChannel


@dataclass(slots=True)
class Entry:
    """A request for a decision, or with `done`, the end of an agent's life."""

    # Names one life. Unity's own id lasts across episodes, so it is not enough.
    agent: str
    unity_id: int
    behaviour: Behaviour
    observation: Any
    # Both rewards are sums since this agent's previous entry.
    reward: float
    group_reward: float
    # 0 is no group.
    group: int
    done: bool
    truncated: bool


class Scene:
    """A running game. The player starts at once, and the first `reset` waits for it."""

    def __init__(self, settings: Settings, side_channels: Iterable[SideChannel] = ()) -> None:
        # Warnings for the user, which the caller takes out.
        self.notes: list[str] = []
        self.channels = Channels(settings, side_channels, self.notes)
        # By full name, in the order in which they appeared.
        self.behaviours: dict[str, Behaviour] = {}
        self.connection = Connection(settings)
        self.decoding_seconds = 0.0
        self._settings = settings
        self._announcements: dict[str, Any] = {}
        self._cameras: dict[str, CameraWatch] = {}
        # An agent that changes its behaviour keeps its id, so each behaviour has its own table.
        self._living: dict[str, dict[int, str]] = {}
        self._lives = itertools.count()
        # Actions carry no id: they are matched with these by position.
        self._asking: dict[str, list[str]] = {}

    def reset(self) -> list[Entry]:
        """Abandon every agent's episode, and return the first entries, at least one decision."""
        if not self.connection.is_open:
            self.connection.open()
            if (package := self.connection.package[:20]).startswith(("0.", "1.")):
                self.notes.append(
                    f"The game has version {package} of the ML-Agents package. It trains, but "
                    "Unity will refuse the exported model until you update the package to 2.0."
                )
        for living in self._living.values():
            living.clear()
        self._send(schema.Envelope(input={"step": {"command": schema.RESET}}))
        entries = self.receive()
        since = time.monotonic()
        while not entries:
            if time.monotonic() - since > self._settings.timeout:
                raise self.connection.no_decision()
            self.connection.on_wait()
            entries = self.step({})
        return entries

    def step(self, actions: Mapping[str, Any]) -> list[Entry]:
        """Send the actions, keyed by `Entry.agent`, and return the next entries."""
        self.send(actions)
        return self.receive()

    def send(self, actions: Mapping[str, Any]) -> None:
        """Send the actions, so that the game runs on. An agent that is left out gets zeros."""
        message = schema.Envelope(input={"step": {}})
        for name, agents in self._asking.items():
            into = message.input.step.behaviours.add(name=name).agents.each
            chosen = [actions.get(agent) for agent in agents]
            self.behaviours[name].encode(chosen, into, self.connection.needs_legacy_actions)
        self._send(message)

    def receive(self) -> list[Entry]:
        """Wait for the next entries: at most one for each life, whose first is a decision."""
        output = self.connection.receive()
        start = time.perf_counter()
        entries: list[Entry] = []
        try:
            for announcement in output.greeting.behaviours:
                self._announcements[announcement.name] = announcement
            if data := output.step.side_channel:
                self.channels.deliver(data)
            # A map's order on the wire means nothing, and must not change what a seed does.
            for listed in sorted(output.step.behaviours, key=lambda listed: listed.name):
                if reports := list(listed.agents.each):
                    entries += self._read(self._behaviour(listed.name, reports[0]), reports)
        except MalformedError as error:
            cause = f"The game sent malformed data: {error}. Mend the agent that sends it."
            raise self.connection.error(cause) from None
        self.decoding_seconds += time.perf_counter() - start
        return entries

    def close(self) -> None:
        """End the player and the connection."""
        self.connection.close()

    def _send(self, message: Any) -> None:
        message.input.step.side_channel = self.channels.outgoing()
        self._asking = {}
        self.connection.send(message)

    def _behaviour(self, name: str, first: Any) -> Behaviour:
        if name not in self.behaviours:
            if name not in self._announcements:
                raise MalformedError(f"agents of {name}, a behaviour that it never announced")
            behaviour = Behaviour(self._announcements[name], first, self.connection.package)
            self.behaviours[name], self._living[name] = behaviour, {}
            self._cameras[name] = CameraWatch(behaviour.sensors)
        return self.behaviours[name]

    def _read(self, behaviour: Behaviour, reports: list[Any]) -> Iterable[Entry]:
        """Return the entries for one behaviour's reports, and note who awaits an action."""
        living = self._living[behaviour.full_name]
        # By life: its last entry here, and whether it also began here.
        entries: dict[str, tuple[Entry, bool]] = {}
        for report, observation in zip(reports, self._observe(behaviour, reports), strict=True):
            unity_id = report.id
            done = report.done
            reward, group_reward = report.reward, report.group_reward
            if not math.isfinite(reward + group_reward):
                raise MalformedError(f"NaN or infinity as a reward of {behaviour.name}")
            agent = living.pop(unity_id, None) if done else living.get(unity_id)
            is_new = agent is None
            if agent is None:
                if done:
                    continue  # It never asked for a decision, or has been abandoned by a reset.
                agent = living[unity_id] = f"{behaviour.name}_{next(self._lives)}"
            if not done:
                self._asking.setdefault(behaviour.full_name, []).append(agent)
            truncated = done and report.cut_short
            entry = Entry(
                agent,
                unity_id,
                behaviour,
                observation,
                reward,
                group_reward,
                report.group,
                done,
                truncated,
            )
            # An agent can ask, and then be ended by another before the message is sent.
            earlier, began_here = entries.pop(agent, (None, is_new))
            if earlier is not None:
                entry.reward += earlier.reward
                entry.group_reward += earlier.group_reward
            if not (done and began_here):
                entries[agent] = entry, began_here
        return [entry for entry, _ in entries.values()]

    def _observe(self, behaviour: Behaviour, reports: list[Any]) -> list[Any]:
        """Return each report's observation, and check for bad masks and blank cameras."""
        had_bad_masks = behaviour.has_misfit_masks
        columns = behaviour.decode(reports)
        observations = behaviour.observations(columns, reports)
        if behaviour.has_misfit_masks and not had_bad_masks:
            self.notes.append(
                f"{behaviour.name} sends action masks whose length is not the sum of its "
                "branches. They are ignored."
            )
        if sensor := self._cameras[behaviour.full_name].blank_sensor(columns):
            camera = f"The camera {sensor.name} of {behaviour.name}"
            blank = f"{camera} was blank in its first {EXCHANGES_TO_JUDGE} exchanges"
            if self._settings.no_graphics:
                raise self.connection.error(
                    f"{blank}, as Unity renders nothing under --no-graphics. Use --no-graphics "
                    "false; on a machine without a display, start the command with xvfb-run.",
                    can_recover=False,
                )
            self.notes.append(f"{blank}. A server build, or -nographics, renders nothing.")
        return observations
