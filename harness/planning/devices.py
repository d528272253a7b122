"""Decides which of playing, acting and learning a run that has GPUs does on them."""

import importlib.util
from collections.abc import Sequence

from harness.data.plan import Plan
from harness.metrics.env_settings import has_preferences
from harness.planning import hooks
from harness.planning.room import Room
from harness.planning.work import Work
from harness.policy.description import (
    AGENT_INDEX,
    PREVIOUS_ACTION,
    PREVIOUS_REWARD,
    PolicyDescription,
)
from harness.rollout.adapters.kind import kind_of
from harness.rollout.game import Game
from harness.spec.blocks.algorithms import PolicyGradientSpec
from harness.spec.blocks.environment import EnvSpec
from harness.spec.blocks.resources import MOST_GAMES_PER_RUNNER
from harness.spec.model import Spec

GPU = "cuda"
# A GPU takes half a millisecond for a step of any number of games, in which cores play this many.
_LEAST_GAMES = 64
# Without a graph, a GPU takes longer to be given a pass than a core takes for so many products.
_LEAST_PRODUCTS = 10**8
# In seconds, from a prototype on an H100: starting CUDA and its libraries, a gradient step with a
# graph and without, and a step of all games, with a part for each of a game's players.
_START, _GRAPHED_STEP, _EAGER_STEP, _GAME_STEP, _PLAYER_STEP = 8, 4e-4, 4e-3, 3e-4, 1e-4
# What else an update takes.
_UPDATE = 0.01
# So many cores' worth of games can be sent to one learner. That time is known less well.
_MOST_FEEDING_SPEED, _FEEDING_MARGIN = 8, 1.5


def why_games_on_cpu(plan: Plan, room: Room, games: int) -> str | None:
    """Return why a run with so many games in all plays them on the CPU, or None if it does not."""
    spec, wanted = plan.spec, plan.spec.env.wanted_device
    if wanted == "cpu":
        return "env.device says so"
    if not spec.resources.gpus:
        return "the run has no GPU"
    if reason := kind_of(spec.env).why_no_device_games() or _what_needs_the_host(plan):
        return reason
    # What a cluster's nodes have is not known here.
    if not (room.is_cluster or importlib.util.find_spec("numba_cuda")):
        return 'the extra gpu is not installed, as by pip install ".[gpu]"'
    if wanted == "auto" and games < _LEAST_GAMES * spec.resources.learner_count:
        return f"a GPU is faster only with {_LEAST_GAMES} games or more"
    return None


def why_players_on_cpu(
    env: EnvSpec, descriptions: Sequence[PolicyDescription], bots: Sequence[str]
) -> str | None:
    """Return why games with these networks and bots cannot play on a GPU, if they cannot."""
    known = {AGENT_INDEX, PREVIOUS_ACTION, PREVIOUS_REWARD}
    known |= {part.name for part in descriptions[0].observations}
    if others := {name for each in descriptions for name in each.input_names} - known:
        return f"a policy takes the input {min(others)}"
    if any(each.traits.stock for each in descriptions):
        return "a policy from RLlib plays in them"
    return kind_of(env).why_no_device_bots(bots) if bots else None


def with_one_runner_each(plan: Plan, room: Room) -> tuple[Spec, str | None]:
    """Return the spec with each GPU's games in one batch, and a sentence if that is news."""
    spec, resources = plan.spec, plan.spec.resources
    workers, games = resources.learner_count, resources.env_count
    if spec.is_group or why_games_on_cpu(plan, room, games):
        return spec, None
    each = min(games // workers, MOST_GAMES_PER_RUNNER)
    merged = {"runners": workers, "envs_per_runner": each, "runner_threads": True}
    note = f"A GPU plays its games as one runner, so resources.runners is {workers}."
    changed = spec.model_copy(update={"resources": resources.model_copy(update=merged)})
    return changed, note if resources.runner_count > workers else None


def why_samples_on_host(plan: Plan) -> str | None:
    """Return why what is played on a GPU is copied to the host after each rollout, if it is."""
    spec = plan.spec
    if code := next(iter(spec.learner_code()), hooks.callback_with(spec, ["on_sample_end"])):
        return f"{code} is given NumPy's arrays"
    for algorithm in map(spec.algorithm_for, plan.policies):
        if not isinstance(algorithm, PolicyGradientSpec):
            return f"the replay buffer of {algorithm.name} is there"
    return None


def is_faster_without_gpu(plan: Plan, room: Room, speed: float) -> bool:
    """Return whether a run of Melting Pot would end sooner on cores as fast as `speed` of them.

    It is false where the spec says where to play, and where the work or the cores are unknown.
    """
    spec, resources, work = plan.spec, plan.spec.resources, Work.of(plan)
    is_known = plan.engine and not (spec.network_code() or spec.is_group or room.is_cluster)
    if not (resources.gpus and is_known and spec.env.wanted_device == "auto"):
        return False
    has_graphs = spec.graphs_networks and isinstance(spec.algorithm, PolicyGradientSpec)
    step = work.gradient_steps * (_GRAPHED_STEP if has_graphs else _EAGER_STEP)
    step += _UPDATE / work.env_steps_per_update
    margin = 1.0
    if why_games_on_cpu(plan, room, resources.env_count):
        step += (work.step_seconds - work.learning_seconds) / min(speed, _MOST_FEEDING_SPEED)
        margin = _FEEDING_MARGIN
    else:
        step += (_GAME_STEP + _PLAYER_STEP * len(plan.assignment)) / resources.env_count
    share_saved = 1 - margin * step * speed / work.step_seconds
    seconds = min(work.core_seconds / speed, work.seconds)
    return share_saved <= 0 or share_saved * seconds < margin * _START


def learns_faster_on_cpu(plan: Plan) -> bool:
    """Return whether its gradient steps are small, and have no graph or wait for a slow game."""
    algorithms = list(map(plan.spec.algorithm_for, plan.policies))
    has_graphs = any(isinstance(each, PolicyGradientSpec) for each in algorithms)
    return (
        not (plan.has_late_spaces or plan.is_batch or plan.spec.learner_code())
        and all(each.has_kernels for each in plan.policies.values())
        and not (has_graphs and plan.engine)
        and Work.of(plan).products < _LEAST_PRODUCTS
    )


def acts_faster_on_gpu(plan: Plan) -> bool:
    """Return whether a policy's pass over one runner's games repays the way there and back."""
    work = Work.of(plan)
    rows = plan.spec.resources.envs_per_runner * len(plan.assignment) / max(1, len(plan.policies))
    return rows * work.products >= _LEAST_PRODUCTS * work.rows


def _what_needs_the_host(plan: Plan) -> str | None:
    spec = plan.spec
    algorithms, shapings = spec.blocks("algorithm").values(), spec.blocks("shaping").values()
    lessons = spec.lessons().values()
    if callback := hooks.callback_with(spec, hooks.GAME_HOOKS):
        return f"{callback} has a hook that takes a single game or its episode"
    obstacles = {
        "a scripted policy plays in them": spec.population and spec.population.scripts,
        "a shaping function sees each step": any(each.function for each in shapings),
        "the global state is learned from": plan.global_state_shape is not None,
        "players have social preferences of their own": has_preferences(spec),
        "they go on during learning, with max_lag": spec.algorithm.max_lag,
        "a rollout ends by a count of agent steps": spec.stop.policy_agent_steps
        or any(each.agent_steps_per_update for each in algorithms),
        "a lesson changes or resets them": any(each.env or each.reset for each in lessons),
    }
    reason = next(filter(obstacles.get, obstacles), None)
    return reason or why_players_on_cpu(spec.env, plan.descriptions, Game.of(plan).bots)
