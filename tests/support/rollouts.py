"""Samples from a `Collector` in the test's process, with neither a trainer nor RLlib's runner."""

import itertools

from harness.data.messages import SampleRequest
from harness.metrics.env_settings import EnvSettings
from harness.policy.network import PolicyNetwork, arrays_of
from harness.rollout.collector import seed_runner
from harness.rollout.listener import NullListener
from harness.rollout.ragged_collector import RaggedCollector
from tests.support import plan_of


class Runner:
    """A collector for a plan, with the `networks` that it acts with, by policy."""

    def __init__(self, plan, collector=RaggedCollector):
        self.plan = plan
        self.networks = {}
        self._late_policies = {}
        seed = seed_runner(plan, 1, 0)
        self.collector = collector(plan, 1, seed, self._network_for, NullListener())
        assert self.collector.open().failure is None

    def replies(self, quota, version=0, opponent_pool=None):
        """Yield the replies to a request for `quota` env steps, and add any missing policy."""
        while True:
            weights = {name: arrays_of(network) for name, network in self.networks.items()}
            request = SampleRequest(
                version, weights, EnvSettings(), self._late_policies, opponent_pool=opponent_pool
            )
            reply = self.collector.sample(request, quota)
            for name, description in reply.missing_policies.items():
                self._late_policies[name] = description
                self._network_for(name, description)
            yield reply

    def roll_out(self, quota, version=0, opponent_pool=None):
        """Return a rollout of `quota` env steps, and check that nothing went wrong in it."""
        for reply in itertools.islice(self.replies(quota, version, opponent_pool), 1000):
            assert reply.failure is None
            assert not reply.faults
            if reply.rollout:
                return reply.rollout
        raise AssertionError("The rollout never ended.")

    def _network_for(self, name, description):
        if name not in self.networks:
            self.networks[name] = PolicyNetwork(description)
        return self.networks[name]


def start_runner(overrides):
    """Return a `Runner` for `QUICK` with these overrides."""
    return Runner(plan_of(overrides))
