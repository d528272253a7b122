"""An evaluation's worker, called as the scheduler calls it."""

import random

import numpy as np
import torch

from envs.probes import Identity
from harness.data.plan import FrozenPolicy
from harness.evaluation.records import Match, Rules, Side
from harness.evaluation.worker import EvalActor
from harness.policy.network import PolicyNetwork, arrays_of
from tests.support import plan_of


class Lottery(Identity):
    """Pays what the global generators draw."""

    def step(self, action_dict):
        observations, rewards, *rest = super().step(action_dict)
        prize = random.random() + np.random.random() + torch.rand(1).item()
        return observations, dict.fromkeys(rewards, prize), *rest


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def seed_all(seed):
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)


def records_of(match, numbers):
    worker, records = EvalActor(1), {}
    for place, number in enumerate(numbers):
        reply = worker.begin(None if place else match, range(number, number + 1))
        while not (reply.records or reply.fault or reply.failure):
            reply = worker.play_on()
        (records[number],) = reply.records
    worker.stop()
    return records


def test_an_episode_depends_on_no_earlier_one_and_leaves_the_callers_generators_alone():
    plan = plan_of({"env": f"{__name__}:Lottery"})
    description = plan.policies["shared"]
    policies = {"shared": FrozenPolicy(description, arrays_of(PolicyNetwork(description)))}
    sides = Side("run", plan, {}, policies, plan.trained_agents), Side("random", plan)
    match = Match("own", Rules(3, 0), plan, {}, sides)
    seed_all(1)
    expected = draws()
    seed_all(1)
    records = records_of(match, [0, 1, 2])
    assert draws() == expected
    assert records_of(match, [2, 0, 1]) == records
    assert len({record["return_per_capita"] for record in records.values()}) == 3
