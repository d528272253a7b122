"""A run whose stop criteria can never be met is failed, and no other."""

import dataclasses
import types

import pytest

from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.run_state import RunState
from harness.spec.blocks.partners import past_of
from harness.training.stall import StallDetector
from tests.support import spec_of

EPISODE = {"length": 10}


class Watched:
    """A detector that is shown made-up updates of a run with the policies red and blue."""

    def __init__(self, overrides=None, **plan):
        spec = spec_of(overrides)
        self.state = RunState(spec, ["red", "blue"])
        self._detector = StallDetector(dataclasses.replace(Plan(spec), **plan))

    def updates(self, count=1, is_last=False, **fields):
        """Show `count` updates, which are healthy apart from `fields`."""
        healthy = {
            "env_steps": 100,
            "player_steps": {"red": 100, "blue": 100},
            "seconds": 1.0,
            "has_samples": True,
            "episodes": [EPISODE],
        }
        for _ in range(count):
            self._detector.check(types.SimpleNamespace(**healthy | fields), self.state, is_last)


def test_three_empty_updates_in_a_row_fail_the_run():
    run = Watched()
    run.updates(2, has_samples=False)
    run.updates()
    run.updates(2, has_samples=False)
    with pytest.raises(RunError, match=r"last 3 updates had no samples.*terminateds"):
        run.updates(has_samples=False)


def test_a_run_cannot_finish_without_any_sample():
    with pytest.raises(RunError, match="had no samples"):
        Watched().updates(has_samples=False, is_last=True)


def test_an_empty_last_update_is_no_fault_after_others():
    run = Watched()
    run.updates()
    run.updates(has_samples=False, is_last=True)


def test_a_unity_scene_may_be_empty_until_its_timeout():
    run = Watched({"env": {"kind": "unity", "timeout": 60}, "algorithm": {}})
    run.updates(5, has_samples=False, seconds=10)
    with pytest.raises(RunError, match=r"last 6 updates.*agents of the behaviours"):
        run.updates(has_samples=False, seconds=10)


@pytest.mark.parametrize(("episode_length", "limit"), [(10, 300_000), (10_000, 600_000)])
def test_an_episode_budget_fails_once_no_environment_has_ended_one_for_long(episode_length, limit):
    resources = {"runners": 1, "envs_per_runner": 3}
    run = Watched({"stop": {"episodes": 1}, "resources": resources}, episode_length=episode_length)
    run.updates(env_steps=limit - 1, episodes=[])
    run.updates()
    run.updates(env_steps=limit - 1, episodes=[])
    with pytest.raises(RunError, match=f"No episode has ended in {limit:,} env steps"):
        run.updates(env_steps=1, episodes=[])


@pytest.mark.parametrize("other", ["time", "policy_agent_steps"])
def test_with_another_budget_episodes_need_not_end(other):
    Watched({"stop": {"episodes": 1, other: 1000}}).updates(env_steps=10**9, episodes=[])


def test_a_policy_budget_fails_if_its_policy_stops_playing():
    run = Watched({"stop": {"policy_agent_steps": 1000}})
    run.state.counters.policy_agent_steps = {"red": 1000, "blue": 10}
    run.updates(49, player_steps={"red": 100})
    # As a self-play opponent, blue is only waiting for its turn.
    run.updates(player_steps={"red": 100, past_of("blue"): 100})
    run.updates(49, player_steps={"red": 100})
    with pytest.raises(RunError, match="in 50 updates, blue has not played"):
        run.updates(player_steps={"red": 100})


def test_a_policy_budget_that_names_no_policy_fails():
    run = Watched({"stop": {"policy_agent_steps": {"green": 1000}}})
    with pytest.raises(RunError, match=r"no policy that it names has played.*are red, blue"):
        run.updates(50)
