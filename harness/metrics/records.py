"""The types of the records that a run logs and stores as JSON. Their keys are a stored format."""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

from envs.digests import GameIdentity

Status = Literal["running", "finished", "interrupted", "failed"]
# Numbers by name, such as an episode's metrics.
Measures = dict[str, float]
# A lesson's name, or with several curricula, one name for each curriculum.
LessonNames = str | dict[str, str]
# One policy's losses in one update, by name, and under `schedules` the values of its schedules.
LearningStatistics = dict[str, float | dict[str, float] | None]

# One agent's part of an episode. `return` is the game's own reward, and `behaviour` counts events.
AgentRecord = TypedDict(
    "AgentRecord",
    {
        "policy": str,
        "guest": NotRequired[bool],
        "member": NotRequired[str],
        "team": NotRequired[str],
        "return": float,
        "shaped_return": float,
        "agent_steps": int,
        "rewarded_steps": NotRequired[int],
        "behaviour": Measures,
        "elo": NotRequired[float],
        "preferences": NotRequired[Measures],
    },
)


class MatchRecord(TypedDict):
    """An episode of self-play, from the side of the team that was learning."""

    team: str
    # By policy: the snapshot that played, or None for the current weights.
    opponents: dict[str, int | None]
    # From 0 for a loss to 1 for a win. None if the episode had no result.
    result: float | None


class EpisodeRecord(TypedDict):
    """One line of episodes.jsonl."""

    # The env step at which it ended. An evaluation's episodes have none.
    env_steps: NotRequired[int]
    length: int
    return_per_capita: float | None
    truncated: bool
    # Unique within a run, where it is known.
    id: int | None
    seed: int
    lesson: NotRequired[LessonNames]
    parameters: NotRequired[dict[str, Any]]
    match: NotRequired[MatchRecord]
    social: Measures
    agents: dict[str, AgentRecord]
    # Beyond `log_episodes`: the log has one episode in so many here.
    stands_for: NotRequired[int]
    # An evaluation stopped it at its `max_length`.
    cut_short: NotRequired[bool]
    # In an evaluation of Unity: 1, 0.5 or 0, by the sign of the reward with which it terminated.
    result: NotRequired[float]


class CountersData(TypedDict):
    """The fields of `Counters`."""

    env_steps: int
    agent_steps: int
    episodes: int
    iterations: int
    seconds: float
    restarts: int
    dropped_episodes: int
    policy_agent_steps: dict[str, int]


class RecentStatistics(TypedDict):
    """Means over the latest episodes. Each is None before the first episode has ended."""

    return_per_capita: float | None
    total_return: float | None
    shaped_return_per_capita: float | None
    length: float | None
    behaviour: dict[str, float | None]
    reward_density: NotRequired[float | None]
    # Only for all players together.
    social: NotRequired[dict[str, float | None]]


class FinalMeans(RecentStatistics):
    """Means over the final window, as summary.json has them."""

    return_standard_error: float | None
    return_episodes: int
    # Only for a policy in self-play.
    elo: NotRequired[float]


class SelfPlayStatistics(TypedDict):
    """Where self-play stands. `elo` and `snapshots` are by policy."""

    learning_team: str | None
    turn: int
    elo: dict[str, float]
    snapshots: dict[str, int]


class RunStatistics(CountersData, RecentStatistics):
    """A run's counters and recent results. In summary.json, `FinalMeans` replace the latter."""

    # By policy or guest. In a `MetricsLine`, one that learned also has its `LearningStatistics`.
    policies: dict[str, RecentStatistics]
    self_play: NotRequired[SelfPlayStatistics]
    lesson: NotRequired[LessonNames]
    lesson_index: NotRequired[int | dict[str, int]]


class SideScores(TypedDict):
    """The means of an evaluation for some of the agents, over the episodes in which they played."""

    episodes: int
    return_per_capita: float | None
    standard_error: float | None
    behaviour: Measures


class ScoreRecord(TypedDict):
    """What every entry of an evaluation has, whether of a scenario or of cross-play."""

    scenario: str
    episodes: int
    focal_per_capita_return: float | None
    standard_error: float | None
    social: dict[str, float | None]
    # The number of episodes that were stopped at the evaluation's `max_length`.
    cut_short: int
    # The label of the evaluated run. An evaluation during training has none.
    run: NotRequired[str]
    # The name of the file with its decisions, in the evaluation's folder.
    trajectories: NotRequired[str]


class CrossPlayRecord(ScoreRecord):
    """One cell of the cross-play matrix: the score of `run` when it plays beside `partner`."""

    partner: str
    # The share of the episodes in which `run` earned more than `partner`. A draw counts half.
    win_rate: float | None
    win_rate_standard_error: float | None


class ScenarioRecord(ScoreRecord):
    """One scenario's results, as `evaluate --json` prints them."""

    background_per_capita_return: float | None
    background_standard_error: float | None
    length: float | None
    behaviour: Measures
    policies: dict[str, SideScores]
    # Why the scenario was not played.
    skipped: NotRequired[str]
    # The file's name, in the evaluation's folder.
    video: NotRequired[str]
    # These three are added by `scores.with_baseline`.
    normalised_score: NotRequired[float | None]
    normalised_standard_error: NotRequired[float | None]
    baselines: NotRequired[Mapping[str, Any] | None]
    # The run was trained in this scenario, or beside one of its bots.
    is_exploiter: NotRequired[bool]
    # The env steps of the checkpoint that played.
    checkpoint: NotRequired[int]
    # In a line-up: the background, and how many slots each side filled.
    partner: NotRequired[str]
    players: NotRequired[int]
    partner_players: NotRequired[int]


class MetricsLine(RunStatistics):
    """One line of metrics.jsonl: the run's statistics after an update, and that update's own."""

    env_steps_per_second: float
    agent_steps_per_second: float
    # By timer, and the `total`.
    update_seconds: Measures
    shaping: dict[str, float | Measures]
    # With asynchronous sampling: the lag, the queue and the idle shares.
    pipeline: NotRequired[Measures]
    # What the game itself reported.
    game: NotRequired[dict[str, float | None]]
    # What users' callbacks logged, nested as they nested it.
    custom: NotRequired[dict[str, Any]]
    # By scenario, if there was an evaluation.
    evaluation: NotRequired[dict[str, ScenarioRecord]]
    evaluation_seconds: NotRequired[float]


class CurriculumData(TypedDict, total=False):
    """Where a run stands in one curriculum."""

    lesson: str
    lesson_episodes: int
    lesson_recent: dict[str, list[Measures]]


class PlateauData(TypedDict, total=False):
    """The fields of `PlateauWatch`."""

    best: Measures
    improved_at: int | None


class PoolEntryData(TypedDict):
    """The fields of `PoolEntry`."""

    taken_at: int
    elo: float
    beaten: float


class PolicyRatingData(TypedDict):
    """The fields of `PolicyRating`."""

    elo: float
    pool: list[PoolEntryData]


class LeagueData(TypedDict, total=False):
    """A `League` as checkpoints store it."""

    standings: dict[str, PolicyRatingData]
    turn: int
    teams: list[str]
    steps_in_turn: int


class Sums(TypedDict):
    """One player's metrics, added up over some episodes."""

    episodes: int
    totals: Measures
    # The number of episodes in which each metric was defined.
    counts: dict[str, int]
    # The root of the summed squares of the returns' distances from their mean.
    spread: float


class Block(TypedDict):
    """The episodes of the updates between two env steps."""

    since: int
    until: int
    players: dict[str, Sums]


class WindowData(TypedDict):
    """The final window. It is replaced and never changed, so snapshots can share it."""

    # Where the present lesson began, or the game last changed. Nothing earlier counts.
    since: int
    until: int
    # In env steps.
    longest_update: int
    blocks: list[Block]


class RunStateData(TypedDict, total=False):
    """A `RunState` as checkpoints store it."""

    counters: CountersData
    recent: dict[str, list[Measures]]
    window: WindowData
    timers: Measures
    plateau: PlateauData
    # The keys of `stop.plateau` that say what is measured.
    plateau_measure: dict[str, object] | None
    # By name. A single curriculum has the empty name.
    curricula: dict[str, CurriculumData]
    league: LeagueData
    # The states of users' shaping functions and callbacks: by process, and then by their owner.
    user_state: dict[str, dict[str, str]]


# One dotted key of the spec that a resume changed.
SpecChange = TypedDict("SpecChange", {"key": str, "from": Any, "to": Any})


class AttemptRecord(TypedDict):
    """When, how and with what code an attempt was started. summary.json lists them."""

    # Random. The first attempt's is the run's.
    id: str | None
    started: str
    command: str
    commit: str | None
    # Of the repository that the command was run in, which may hold the user's own code.
    working_commit: str | None
    # Versions by name.
    packages: dict[str, str]
    machine: str
    # The rest is None where it is unknown, and in the summary of a sweep or of all phases.
    # The env step that it started from.
    env_steps: int | None
    # The SHA-256 of each of the user's modules and data files, by its relative name.
    code: dict[str, str] | None
    # The fork or build that it played. None beside a known `code` says that it played neither.
    game: GameIdentity | None
    # Against the spec of the checkpoint that it started from.
    changes: list[SpecChange] | None
    # The scenarios and bots that its weights have trained beside, also before this run.
    met: list[str] | None
    # The same for the runs that were its guests, by their ids.
    partners: list[str] | None
    # The checksum of the weights that it started from, with `init_from` or after another phase.
    parent: str | None


class SummaryHeader(TypedDict):
    """The keys that every summary.json begins with, whether of a run, of phases or of a sweep."""

    # It stays the same when the run is moved or copied.
    id: str | None
    status: Status
    stop_reason: str | None
    stop_criterion: str | None
    experiment: str
    seed: int
    # These three are the first attempt's.
    command: str | None
    commit: str | None
    packages: dict[str, str] | None
    attempts: list[AttemptRecord]


class TimerTree(TypedDict):
    """A node of timers.json."""

    seconds: float
    children: NotRequired[dict[str, "TimerTree"]]
