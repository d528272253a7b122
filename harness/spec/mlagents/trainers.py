"""One behaviour's settings as `network` and `algorithm` blocks."""

from typing import Any

from harness.spec.mlagents.config import Trainer
from harness.spec.network import ATTENTION_HEADS

# Filters, kernel and stride of each layer.
_ENCODERS = {
    "simple": [(16, 8, 4), (32, 4, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "match3": [(35, 3, 1), (144, 3, 1)],
    "resnet": [(16, 3, 2), (32, 3, 2), (32, 3, 2)],
    "fully_connected": [],
}
# Where ML-Agents' linear schedules end. Its learning rate's is 1e-10.
_LAST_ENTROPY, _LAST_CLIP = 1e-5, 0.1


def network_block(trainer: Trainer) -> dict[str, Any]:
    network, memory = trainer.network_settings, trainer.network_settings.memory
    blocks = {"residual_blocks": 2} if network.vis_encode_type == "resnet" else {}
    return {
        "conv": [
            {"filters": filters, "kernel": kernel, "stride": stride, **blocks}
            for filters, kernel, stride in _ENCODERS[network.vis_encode_type]
        ],
        "hidden": [network.hidden_units] * max(1, network.num_layers),
        "attention": max(1, network.hidden_units // ATTENTION_HEADS) * ATTENTION_HEADS,
        # Its size counts both halves of the LSTM's state.
        "lstm": memory.memory_size // 2 if memory else 0,
        **({"sequence_length": memory.sequence_length} if memory else {}),
        "normalize": network.normalize,
        "shared_trunk": trainer.hyperparameters.shared_critic,
    }


def algorithm_block(trainer: Trainer) -> dict[str, Any]:
    given, reward = trainer.hyperparameters, trainer.reward_signals.extrinsic

    def schedule(decay: str, start: float, end: float) -> Any:
        line = {"start": start, "end": end, "over": trainer.max_steps, "unit": "agent_steps"}
        return line if decay == "linear" else start

    return {
        "agent_steps_per_update": given.buffer_size,
        "epochs": given.num_epoch,
        "minibatch_size": given.batch_size,
        "learning_rate": schedule(given.learning_rate_schedule, given.learning_rate, 0.0),
        "entropy": schedule(given.beta_schedule, given.beta, _LAST_ENTROPY),
        "clip": schedule(given.epsilon_schedule, given.epsilon, _LAST_CLIP),
        "gamma": reward.gamma,
        "gae_lambda": given.lambd,
        "horizon": trainer.time_horizon,
        "reward_scale": reward.strength,
        "max_gradient_norm": 0,
    }
