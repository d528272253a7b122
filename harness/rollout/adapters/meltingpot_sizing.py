"""Chooses the runners and games of a Melting Pot run, where its spec leaves them out."""

import math

from harness.spec import machine
from harness.spec.model import ResourcesSpec, Spec

_BYTES_PER_RUNNER = 10**9
_BYTES_BESIDE_RUNNERS = 2 * 10**9
# With less of an update for each game, most advantages would rest on the critic alone.
_ENV_STEPS_PER_GAME = 128
# Further Lua engines in one process lose more in the CPU's cache than larger batches gain.
_MAX_LUA_GAMES_PER_RUNNER = 4
# Past this, the compiled engine gains no more speed.
_MAX_COMPILED_GAMES_PER_RUNNER = 64
# With fewer games, a thread spends more time waiting for the GIL than it saves.
_MIN_GAMES_PER_THREAD = 4
_MAX_THREADS = 4
# The budget should give each game about this many episodes, so that most of them end.
_EPISODES_PER_GAME = 4


def for_lua_engine(spec: Spec, has_the_machine: bool) -> ResourcesSpec:
    """Give a lone run a runner for each core, and independent policies several games."""
    resources = spec.resources
    if not spec.algorithm.env_steps_per_update:
        return resources
    given = resources.model_fields_set
    most = spec.algorithm.env_steps_per_update // _ENV_STEPS_PER_GAME
    if has_the_machine and "runners" not in given:
        runners = min(_processes_with_room(), most // resources.envs_per_runner)
        resources = resources.model_copy(update={"runners": max(1, runners)})
    # One game would give each policy's forward pass a single row.
    if spec.policies.sharing == "independent" and "envs_per_runner" not in given:
        games = min(_MAX_LUA_GAMES_PER_RUNNER, most // resources.runner_count)
        resources = resources.model_copy(update={"envs_per_runner": max(1, games)})
    return resources


def for_compiled_engine(spec: Spec, has_the_machine: bool, episode_length: int) -> ResourcesSpec:
    """Play as many games as an update and the budget have room for, in threads if possible."""
    resources = spec.resources
    given = resources.model_fields_set
    games = _most_games(spec, episode_length)
    chosen: dict[str, object] = {}
    if "runner_threads" not in given:
        # A user's code may hang or draw from global generators. Many runners are for many nodes.
        fits = "runners" not in given or (has_the_machine and resources.runners <= _MAX_THREADS)
        chosen["runner_threads"] = fits and not spec.runner_code()
    if has_the_machine and "runners" not in given:
        if chosen.get("runner_threads", resources.runner_threads):
            most = min(machine.available_cores(), _MAX_THREADS, games // _MIN_GAMES_PER_THREAD)
        else:
            most = min(_processes_with_room(), games)
        chosen["runners"] = max(1, most)
    resources = resources.model_copy(update=chosen)
    if "envs_per_runner" not in given:
        each = min(games // resources.runner_count, _MAX_COMPILED_GAMES_PER_RUNNER)
        resources = resources.model_copy(update={"envs_per_runner": max(1, each)})
    return resources


def _most_games(spec: Spec, episode_length: int) -> int:
    """Return the most games that leave each a long enough rollout, and enough episodes."""
    stop = spec.stop
    # Where sizes are in agent steps, assume that a game has many players, to err towards few games.
    players = 16
    update = (
        spec.algorithm.env_steps_per_update
        or (spec.algorithm.agent_steps_per_update or 0) // players
    )
    budget = min(
        stop.env_steps or math.inf,
        (stop.iterations or math.inf) * max(1, update),
        (stop.agent_steps or math.inf) / players,
        (stop.episodes or math.inf) * episode_length,
    )
    return int(min(update // _ENV_STEPS_PER_GAME, budget / (_EPISODES_PER_GAME * episode_length)))


def _processes_with_room() -> int:
    room = (machine.memory_bytes() - _BYTES_BESIDE_RUNNERS) // _BYTES_PER_RUNNER
    return min(machine.available_cores(), room)
