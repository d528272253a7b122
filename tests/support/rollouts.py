"""Samples from a `Collector` in the test's process, with neither a worker nor RLlib's runner."""

from harness.data.messages import Orders
from harness.metrics.env_settings import EnvSettings
from harness.policy.network import PolicyNetwork
from harness.rollout.collector import Collector, seed_runner
from tests.support import plan_of


class Runner:
    """A collector for a plan, with the `networks` that it acts with, by policy."""

    def __init__(self, plan):
        self.plan = plan
        self.networks = {}
        self.collector = Collector(plan, 1, seed_runner(plan, 1, 0))
        self._add_policies(plan.policies)

    def attempt(self, quota, version=0, opponent_pool=None, settings=None):
        """Return a rollout of `quota` env steps, or None after a fault. Late policies are made."""
        orders = Orders(version, settings or EnvSettings(), opponent_pool=opponent_pool)
        missing = self.collector.missing_policies
        while (rollout := self.collector.collect(orders, quota)) is None and missing:
            self._add_policies(missing)
            missing.clear()
        return rollout

    def roll_out(self, quota, version=0, opponent_pool=None, settings=None):
        """Return a rollout of `quota` env steps, and check that nothing went wrong in it."""
        rollout = self.attempt(quota, version, opponent_pool, settings)
        assert not self.collector.faults
        return rollout

    def _add_policies(self, descriptions):
        for name, description in descriptions.items():
            self.networks[name] = PolicyNetwork(description)
            self.collector.add_policy(name, self.networks[name])


def start_runner(overrides):
    """Return a `Runner` for `QUICK` with these overrides."""
    return Runner(plan_of(overrides))
