"""What a loop shares with the adapter that plays its games."""

import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from envs.description import AgentId
from envs.errors import describe_exception
from envs.unity.statistics import GameStatistics
from harness.data.messages import Fault
from harness.errors import HarnessError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.metrics.timers import Stopwatch
from harness.rollout.casting import Casting
from harness.rollout.episode import Episode, Player, Slot
from harness.rollout.game import Game
from harness.rollout.listener import Listener
from harness.rollout.seats import Seats


@dataclass(slots=True)
class News:
    """What an adapter has done in one call. The loop then tells its listeners."""

    begun: list[Episode] = field(default_factory=list)
    stepped: list[Episode] = field(default_factory=list)
    # The seats whose agents have ended, and whether each has terminated.
    leaving: dict[int, bool] = field(default_factory=dict)
    ended: list[Episode] = field(default_factory=list)
    dropped: list[Episode] = field(default_factory=list)


class Stage:
    """An adapter fills the `seats` with what its games return, and adds to the `news`."""

    def __init__(
        self,
        game: Game,
        casting: Casting,
        count: int,
        runner_index: int,
        stop_requested: Callable[[], bool],
    ) -> None:
        self.game = game
        self.casting = casting
        # The number of games.
        self.count = count
        self.runner_index = runner_index
        self.stop_requested = stop_requested
        self.listeners: list[Listener] = []
        self.env_settings = EnvSettings()
        self.seats = Seats(game.teams, game.event_names)
        self.news = News()
        # These are raised, and not counted as a game's crash.
        self.fatal_errors: tuple[type[BaseException], ...] = HarnessError, StopRequestedError
        # The loop's owner takes these out.
        self.stopwatch = Stopwatch()
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.statistics = GameStatistics()

    def new_episode(self, game: int) -> Episode | None:
        """Return a game's next episode, or None if it is to rest."""
        if episode := self.casting.new_episode(game):
            episode.lesson = self.env_settings.lesson
        return episode

    def cast(
        self, episode: Episode, agents: Iterable[AgentId], is_start: bool
    ) -> dict[AgentId, Player]:
        """Return who plays each of these agents."""
        slots = {agent: slot_of(self.game, agent) for agent in agents}
        players = self.casting.cast(episode, list(slots.values()), is_start)
        return dict(zip(slots, players, strict=True))

    def crash(
        self, error: BaseException, episodes: Collection[Episode], cause: str | None = None
    ) -> None:
        """Note the fault of a game that has raised `error` with these episodes in progress."""
        if isinstance(error, self.fatal_errors):
            raise error
        traceback.print_exception(error)
        cause = cause or f"The environment crashed with {describe_exception(error)}"
        self.faults.append(Fault(cause, max(1, len(episodes))))


def slot_of(game: Game, agent: AgentId) -> Slot:
    """Return an agent's slot. An agent without a team is a team of one."""
    return Slot(str(agent), game.policy_for(agent), str(game.teams.get(agent, agent)))
