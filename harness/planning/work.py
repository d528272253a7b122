"""Estimates a run's work from its spec, and how many cores that work can keep busy.

Nothing here depends on the machine.
"""

import math
from dataclasses import dataclass
from typing import Self

from harness.data.plan import Plan
from harness.policy.description import PolicyDescription
from harness.spec.blocks.algorithm import AlgorithmSpec
from harness.spec.blocks.network import NetworkSpec

# With less of an update for each game, most advantages would rest on the critic alone.
_ENV_STEPS_PER_GAME = 128
# The budget should give each game about this many episodes, so that most of them end.
_EPISODES_PER_GAME = 4
# A compiled game takes about 1 MB.
_MOST_GAMES = 1024
# A GPU takes as long for a step of a few games as of a thousand, so it gets shorter rollouts.
_ENV_STEPS_PER_DEVICE_GAME = 32
_MOST_GAMES_PER_DEVICE = 4096
# A core that gets less of a minibatch spends most of its time in waiting for the others.
_ROWS_PER_WORKER = 128
_PRODUCTS_PER_THREAD = 10**7
_ROWS_PER_KERNEL_THREAD = 512
# What every worker does in a gradient step, whatever its share, takes as long as so many rows.
_ROWS_OF_A_STEP = 256
# On one recent core: a player's part of a game's step, and a product in acting or learning.
_SECONDS_PER_AGENT_STEP = 3e-6
_SECONDS_PER_PRODUCT = 1.1e-11


@dataclass(frozen=True)
class Work:
    """The sizes of a run. A product is one multiplication by a weight in a forward pass."""

    env_steps_per_update: int
    # The most games that leave each a long enough rollout, and each enough episodes.
    games_per_update: int
    games_per_budget: float
    # The rows and the products of the largest minibatch.
    rows: int
    products: int
    # Whether compiled passes do nearly all of its learning.
    is_compiled: bool
    # What the run's budget would take on one core, and the time that it is allowed.
    core_seconds: float
    seconds: float
    # For one env step: its time on one core, the part of that for learning, and its gradient steps.
    step_seconds: float
    learning_seconds: float
    gradient_steps: float

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """Return the work of a plan whose policies have been described, as far as they can be."""
        spec, stop = plan.spec, plan.spec.stop
        players, policies = len(plan.assignment) or 1, len(plan.policies) or 1
        update = spec.algorithm.env_steps_per_update or max(
            1, (spec.algorithm.agent_steps_per_update or 0) * policies // players
        )
        env_steps = min(
            stop.env_steps or math.inf,
            (stop.iterations or math.inf) * update,
            (stop.agent_steps or math.inf) / players,
            max(stop.policy_agent_steps.values(), default=math.inf) * policies / players,
            (stop.episodes or math.inf) * plan.episode_length,
        )
        learners = [
            (spec.algorithm_for(name), _products_per_row(each.network, each))
            for name, each in plan.policies.items()
        ] or [(spec.algorithm, _products_per_row(spec.network, None))]
        algorithm, products = max(learners, key=lambda each: each[0].minibatch_size * each[1])
        # A minibatch is cut from a replay buffer, or else from an update.
        stored = getattr(algorithm, "replay_size", update * players // policies)
        rows = min(algorithm.minibatch_size, stored)
        # A row is acted on once, and each time that it is learned from costs three such passes.
        passes = 1 + 3 * _uses_of_a_row(algorithm)
        step_seconds = _SECONDS_PER_AGENT_STEP + passes * products * _SECONDS_PER_PRODUCT
        return cls(
            env_steps_per_update=update,
            games_per_update=update // _ENV_STEPS_PER_GAME,
            games_per_budget=env_steps / (_EPISODES_PER_GAME * plan.episode_length),
            rows=rows,
            products=rows * products,
            is_compiled=bool(plan.engine)
            and all(each.has_kernels for each in plan.policies.values())
            and algorithm.needs.state_values
            and not algorithm.intrinsic_rewards,
            core_seconds=env_steps * players * step_seconds,
            seconds=stop.time or math.inf,
            step_seconds=players * step_seconds,
            learning_seconds=players * (passes - 1) * products * _SECONDS_PER_PRODUCT,
            gradient_steps=players * _uses_of_a_row(algorithm) / max(1, rows),
        )

    @property
    def games(self) -> int:
        """The number of games to play, where they cost little."""
        return max(1, int(min(self.games_per_update, self.games_per_budget, _MOST_GAMES)))

    def device_games(self, workers: int) -> int:
        """Return the number of games for so many GPUs. Each gets a power of two."""
        per_update = self.env_steps_per_update / _ENV_STEPS_PER_DEVICE_GAME
        each = min(min(per_update, self.games_per_budget) / workers, _MOST_GAMES_PER_DEVICE)
        return workers << max(1, int(each)).bit_length() - 1

    @property
    def games_key(self) -> str:
        """What to raise for more `games`."""
        if self.games == _MOST_GAMES:
            return "resources.learners and resources.envs_per_runner"
        is_short = self.games_per_budget < self.games_per_update
        return "the budget" if is_short else "algorithm.env_steps_per_update"

    @property
    def workers(self) -> int:
        """The most workers that can share a minibatch."""
        return max(1, self.rows // _ROWS_PER_WORKER)

    def threads(self, workers: int) -> int:
        """Return the most threads that each of so many workers has learning for."""
        cores = self.products // _PRODUCTS_PER_THREAD
        if self.is_compiled:
            cores = min(cores, self.rows // _ROWS_PER_KERNEL_THREAD)
        return max(1, cores // workers)

    def speed(self, workers: int) -> float:
        """Return the speed of so many workers, as a multiple of one's."""
        return (self.rows + _ROWS_OF_A_STEP) / (self.rows / workers + _ROWS_OF_A_STEP)


def _uses_of_a_row(algorithm: AlgorithmSpec) -> float:
    if period := getattr(algorithm, "agent_steps_per_gradient", None):
        return float(algorithm.minibatch_size / period)
    return float(getattr(algorithm, "epochs", 1))


def _products_per_row(network: NetworkSpec, description: PolicyDescription | None) -> int:
    """Return roughly the products for one row. A user's own layers count as the `hidden` ones."""
    products, width = 0, 0
    for part in description.observations if description else ():
        if description and part in description.images:
            height, breadth, channels = part.shape
            for layer in network.conv:
                height, breadth = layer.output_side(height), layer.output_side(breadth)
                inputs = channels + 2 * layer.residual_blocks * layer.filters
                products += height * breadth * layer.kernel**2 * inputs * layer.filters
                channels = layer.filters
            width += height * breadth * channels
        else:
            width += part.size + part.is_image * part.size // 3 * network.cells
    for size in network.hidden:
        products, width = products + width * size, size
    products += 3 * network.hidden[0] ** 2 if network.min_gru else 0
    products += 4 * network.lstm * (width + network.lstm)
    return products if network.shared_trunk else 2 * products
