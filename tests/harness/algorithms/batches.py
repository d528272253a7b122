"""Random experience for any plan, and workers that learn from it without playing."""

import dataclasses

import numpy as np
import torch

from harness.data.trajectories import Fragment, TrainBatch, join
from harness.methods import Ppo
from harness.metrics.counters import Counters
from harness.metrics.timers import Stopwatch
from harness.peers import Peers, ThreadGroup
from harness.training.learning import Learning
from tests.support import plan_of

CPU = torch.device("cpu")


def signals_plan(overrides, kernels=False, **args):
    """Return the plan of a run on `Signals`, which is made with `args`."""
    game = {"factory": "tests.frozen_games:Signals", "args": args}
    plan = plan_of({"env": game, "network.hidden": [8], **overrides})
    return dataclasses.replace(plan, path=dataclasses.replace(plan.path, kernels=kernels))


def batch_of(plan, episodes):
    """Return a batch of these episodes. Their numbers decide all that is in them."""
    sequences = {}
    for episode in episodes:
        for agent, policy in enumerate(plan.assignment.values()):
            sequences.setdefault(policy, []).append(
                _sequence(plan.policies[policy], episode, agent)
            )
    return TrainBatch({policy: join(own) for policy, own in sequences.items()})


def _sequence(description, episode, agent, length=None):
    rng, codec = np.random.default_rng([episode, agent]), description.codec()
    length = length or 2 + (3 * episode + agent) % 7
    rows, chunk = length + 1, description.network.sequence_length
    chosen = [rng.integers(size, size=(rows, 1)) for size in codec.branches]
    actions = np.float32(np.hstack([*chosen, rng.uniform(-0.9, 0.9, (rows, codec.continuous))]))
    inputs = {
        part.name: rng.integers(0, 3 + episode, (rows, *part.shape), np.uint8)
        if part.kind == "pixels"
        else np.float32(rng.normal(episode % 3, 1, (rows, *part.shape)))
        for part in description.observations
    }
    further = {"agent_index": np.full(rows, agent), "previous_action": np.roll(actions, 1, 0)}
    inputs |= {name: each for name, each in further.items() if name in description.input_names}
    steps = {
        "action": actions,
        "logits": np.zeros((rows, codec.logit_count), np.float32),
        "log_prob": np.float32(rng.normal(-1.1, 0.2, rows)),
        "reward": np.float32(rng.normal(episode, 1, rows) * (np.arange(rows) < length)),
        "tick": np.arange(rows),
    }
    about = {"length": length, "terminated": episode % 2 == 0, "is_open": False, "group": 0}
    about |= {"episode_id": episode, "agent": agent, "track": agent}
    size = description.rnn_state_size
    memories = np.float32(rng.normal(size=(-(-rows // chunk), size))) if size else None
    return Fragment(inputs, steps, {k: np.array([v]) for k, v in about.items()}, memories, chunk)


def learning_for(plan, peers=None, device=CPU, states=None):
    """Return a `Learning` that has the plan's policies."""
    learning = Learning(plan, device, peers or Peers())
    learning.add_policies(plan.policies, states or {})
    return learning


def learn(learning, batch, update=0):
    """Run an update, and return its statistics."""
    return learning.learn(batch, Counters(iterations=update), Stopwatch())


def learn_together(plan, *updates):
    """Return each worker's `Learning` and last statistics. An update has a batch for each."""
    group = ThreadGroup(len(updates[0]), take_turns=True)

    def work(rank):
        learning = learning_for(plan, group.peers[rank])
        statistics = [learn(learning, own[rank], index) for index, own in enumerate(updates)]
        return learning, statistics[-1]

    return group.run(work)


def worked_batch(plan, rewards, first_tick=0, is_open=False, **columns):
    """Return one episode in which each agent has a row of `rewards`, and every value is 0.

    With `gae_lambda: 0`, the advantages are those rewards. `columns` are the same for all agents.
    """
    sequences = {}
    for agent, (policy, own) in enumerate(zip(plan.assignment.values(), rewards, strict=True)):
        fragment = _sequence(plan.policies[policy], 0, agent, len(own))
        given = {"reward": own, "value": np.zeros(len(own)), **columns}
        fragment.steps.update({n: np.float32([*each, each[0]]) for n, each in given.items()})
        fragment.steps["tick"] += first_tick
        about = {"is_open": is_open, "terminated": False, "group": plan.agent_teams[agent]}
        fragment.sequences.update({key: np.array([value]) for key, value in about.items()})
        sequences.setdefault(policy, []).append(fragment)
    return TrainBatch({policy: join(own) for policy, own in sequences.items()})


def record_advantages(monkeypatch):
    """Return a dict that gets the advantages that PPO's loss is given, by agent and then tick."""
    seen, loss_terms = {}, Ppo.loss_terms

    def recording(ppo, minibatch, outputs, schedules):
        rows = slice(None) if minibatch.mask is None else minibatch.mask
        steps, given = minibatch.steps[rows], minibatch.advantages[rows]
        for agent, tick, advantage in sorted(zip(steps.agents, steps.ticks, given, strict=True)):
            seen.setdefault(int(agent), {})[int(tick)] = float(advantage)
        return loss_terms(ppo, minibatch, outputs, schedules)

    monkeypatch.setattr(Ppo, "loss_terms", recording)
    return seen
