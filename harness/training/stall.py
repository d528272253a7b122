"""Fails a run that would otherwise go on for ever without getting anywhere."""

from harness.data.job import Update
from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.run_state import RunState
from harness.rollout.adapters.kind import kind_of
from harness.spec.partners import past_of

_EMPTY_UPDATES = 3
# For each environment, when the only budget is in episodes.
_ENDLESS_ENV_STEPS = 100_000
# When the only budgets are policies' own.
_UPDATES_WITHOUT_A_BUDGET = 50


class StallDetector:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._updates = self._empty_updates = self._updates_without_budget = 0
        self._empty_seconds = 0.0
        self._env_steps_without_episode = 0

    def check(self, update: Update, progress: RunState, is_last: bool) -> None:
        self._check_samples(update, is_last)
        stop = self._plan.spec.stop
        if list(stop.budgets()) == ["episodes"] and not stop.policy_agent_steps:
            self._check_episodes(update)
        if not stop.budgets() and not is_last:
            self._check_policy_budgets(update, progress)

    def _check_samples(self, update: Update, is_last: bool) -> None:
        self._updates += 1
        self._empty_updates = 0 if update.has_samples else self._empty_updates + 1
        self._empty_seconds = 0 if update.has_samples else self._empty_seconds + update.seconds
        most = min(self._updates, _EMPTY_UPDATES) if is_last else _EMPTY_UPDATES
        # A Unity scene may be without its trained agents for a while.
        has_waited = is_last or self._empty_seconds >= kind_of(self._plan.spec.env).timeout
        if self._empty_updates >= most and has_waited:
            remedy = (
                "Check that the game has agents of the behaviours that the spec names."
                if self._plan.has_late_spaces
                else "Check that the environment returns observations, and that it sets "
                "terminateds['__all__'] once every agent is done."
            )
            raise RunError(
                f"The last {self._empty_updates} updates had no samples: no agent acted and then "
                f"observed again or ended. {remedy}"
            )

    def _check_episodes(self, update: Update) -> None:
        idle = 0 if update.episodes else self._env_steps_without_episode + update.env_steps
        self._env_steps_without_episode, plan = idle, self._plan
        if (
            idle
            >= max(_ENDLESS_ENV_STEPS, 20 * plan.episode_length) * plan.spec.resources.env_count
        ):
            raise RunError(
                f"No episode has ended in {idle:,} env steps, so stop.episodes may never be met. "
                "Make the environment end its episodes, or add another budget and resume."
            )

    def _check_policy_budgets(self, update: Update, progress: RunState) -> None:
        spec = self._plan.spec
        owed = [
            p
            for p in progress.policies
            if spec.stop.budget_of(p) and not progress.budget_exhausted(p)
        ]
        # As an opponent, a policy is waiting for its team's turn.
        plays = any(name in update.player_steps for p in owed for name in (p, past_of(p)))
        waited = 0 if plays or not update.has_samples else self._updates_without_budget + 1
        self._updates_without_budget = waited
        if waited >= _UPDATES_WITHOUT_A_BUDGET:
            cause = (
                f"{', '.join(owed)} has not played"
                if owed
                else "no policy that it names has played"
            )
            raise RunError(
                f"stop.policy_agent_steps may never be met: in {waited} updates, {cause}. The "
                f"policies are {', '.join(progress.policies)}. Change that budget, and resume."
            )
