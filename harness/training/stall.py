"""Fails a run that would otherwise go on for ever without getting anywhere."""

from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.run_state import RunState
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.partners import past_of
from harness.training.rounds import Round

# So many updates in a row may be without samples.
_EMPTY_UPDATES = 3
# If the only budget is in episodes: so many env steps of each environment may end no episode.
_ENDLESS_ENV_STEPS = 100_000
# If the only budgets are per policy: so many updates in a row may count towards none of them.
_UPDATES_WITHOUT_A_BUDGET = 50


class StallDetector:
    """Watches one attempt's updates for signs that its stop criteria can never be met."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._updates = self._empty_updates = self._updates_without_budget = 0
        self._empty_seconds = 0.0
        self._env_steps_without_episode = 0

    def check(self, update: Round, run_state: RunState, is_last: bool) -> None:
        """Count an update, and raise `RunError` if the run has stalled.

        `is_last` says that a stop criterion has been met, so that no other update follows.
        """
        self._check_samples(update, is_last)
        stop = self._plan.spec.stop
        if list(stop.budgets()) == ["episodes"] and not stop.policy_agent_steps:
            self._check_episodes(update)
        if not stop.budgets() and not is_last:
            self._check_policy_budgets(update, run_state)

    def _check_samples(self, update: Round, is_last: bool) -> None:
        self._updates += 1
        self._empty_updates = 0 if update.has_samples else self._empty_updates + 1
        self._empty_seconds = 0 if update.has_samples else self._empty_seconds + update.seconds
        limit = min(self._updates, _EMPTY_UPDATES) if is_last else _EMPTY_UPDATES
        # A Unity scene may be without its trained agents for a while.
        has_waited = is_last or self._empty_seconds >= kind_of(self._plan.spec.env).timeout
        if self._empty_updates >= limit and has_waited:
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

    def _check_episodes(self, update: Round) -> None:
        idle = 0 if update.episodes else self._env_steps_without_episode + update.env_steps
        self._env_steps_without_episode = idle
        limit = max(_ENDLESS_ENV_STEPS, 20 * self._plan.episode_length)
        if idle >= limit * self._plan.spec.resources.env_count:
            raise RunError(
                f"No episode has ended in {idle:,} env steps, so stop.episodes may never be met. "
                "Make the environment end its episodes, or add another budget and resume."
            )

    def _check_policy_budgets(self, update: Round, run_state: RunState) -> None:
        unfinished = [
            policy
            for policy in run_state.policies
            if self._plan.spec.stop.budget_of(policy) and not run_state.budget_exhausted(policy)
        ]
        # A policy that plays as a self-play opponent is only waiting for its team's turn.
        plays = any(
            policy in update.player_steps or past_of(policy) in update.player_steps
            for policy in unfinished
        )
        waited = 0 if plays or not update.has_samples else self._updates_without_budget + 1
        self._updates_without_budget = waited
        if waited >= _UPDATES_WITHOUT_A_BUDGET:
            cause = (
                f"{', '.join(unfinished)} has not played"
                if unfinished
                else "no policy that it names has played"
            )
            raise RunError(
                f"stop.policy_agent_steps may never be met: in {waited} updates, {cause}. The "
                f"policies are {', '.join(run_state.policies)}. Change that budget, and resume."
            )
