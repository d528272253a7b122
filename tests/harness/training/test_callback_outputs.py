"""What a callback is told about each action, and what it cannot change."""

import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from tests.support import game, lines


class SquashedGap(RLlibCallback):
    """Logs how far the log-probability of a level is from that of a normal draw through tanh."""

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        (own,) = episode.agent_episodes.values()
        action, logits = own.get_actions(0), own.get_extra_model_outputs("action_dist_inputs", 0)
        *branches, mean, log_std = torch.tensor(logits).double().split([3, 2, 2, 1, 1])
        corner, level = action["rest"]
        choices = [action["symbol"] - 5, *corner]
        expected = sum(each.log_softmax(0)[at] for each, at in zip(branches, choices, strict=True))
        squashed = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
        expected += squashed.log_prob(torch.tensor(np.float64(level) - 200) / 100).sum()
        told = own.get_extra_model_outputs("action_logp", 0)
        metrics_logger.log_value("gap", abs(float(told - expected.item())), reduce="max")


def test_sacs_log_probability_is_that_of_the_action_after_tanh(train):
    overrides = game("Mixed") | {"algorithm.name": "sac", "callbacks": f"{__name__}:SquashedGap"}
    result = train(overrides | {"stop.env_steps": 100})
    assert lines(result.folder, "metrics.jsonl")[-1]["custom"]["gap"] < 0.01


class Inflating(RLlibCallback):
    def on_sample_end(self, *, samples, **kwargs):
        for episode in samples.episodes:
            episode["return_per_capita"] = 1e6
            for agent in episode["agents"].values():
                agent["return"] = 1e6


def test_a_callback_cannot_change_the_episodes_that_are_logged(train):
    plain, watched = train(), train({"callbacks": f"{__name__}:Inflating"})
    assert lines(watched.folder, "episodes.jsonl") == lines(plain.folder, "episodes.jsonl")
    assert watched.return_per_capita == plain.return_per_capita
