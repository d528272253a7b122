"""Translation of one behaviour's settings into blocks of a spec."""

from typing import Any

from harness.spec.blocks.network import ATTENTION_HEADS
from harness.spec.mlagents.config import Cloning, Extrinsic, Gail, LearnedSignal, SelfPlay, Trainer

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
# ML-Agents learns after every exchange. Each of our updates also reports and can be saved.
_SAC_AGENT_STEPS_PER_UPDATE = 1000
_CLONING_EPOCHS, _MOST_EPOCHS = 3, 1000


def network_block(trainer: Trainer) -> dict[str, Any]:
    """Return the `network` block for a behaviour."""
    network = trainer.network_settings
    memory = network.memory
    blocks = {"residual_blocks": 2} if network.vis_encode_type == "resnet" else {}
    return {
        "conv": [
            {"filters": filters, "kernel": kernel, "stride": stride, **blocks}
            for filters, kernel, stride in _ENCODERS[network.vis_encode_type]
        ],
        "hidden": [network.hidden_units] * max(1, network.num_layers),
        "attention": max(1, network.hidden_units // ATTENTION_HEADS) * ATTENTION_HEADS,
        # `memory_size` counts both halves of the LSTM's state.
        "lstm": memory.memory_size // 2 if memory else 0,
        **({"sequence_length": memory.sequence_length} if memory else {}),
        "normalize": network.normalize,
        "shared_trunk": getattr(trainer.hyperparameters, "shared_critic", False),
    }


def algorithm_block(trainer: Trainer) -> dict[str, Any]:
    """Return the `algorithm` block for a behaviour."""
    given = trainer.hyperparameters
    signals = trainer.reward_signals
    reward = signals.extrinsic or Extrinsic(strength=0)

    def schedule(decay: str, start: float, end: float) -> dict[str, Any] | float:
        line = {"start": start, "end": end, "over": trainer.max_steps, "unit": "agent_steps"}
        return line if decay == "linear" else start

    common = {
        "minibatch_size": given.batch_size,
        "learning_rate": schedule(given.learning_rate_schedule, given.learning_rate, 0.0),
        "gamma": reward.gamma,
        "reward_scale": reward.strength,
        "max_gradient_norm": 0,
    }
    if learned := signals.learned.items():
        common["intrinsic_rewards"] = [_reward_block(trainer, *each) for each in learned]
    if trainer.behavioral_cloning:
        common["cloning"] = _cloning_block(trainer, trainer.behavioral_cloning)
    if trainer.trainer_type == "sac":
        return {
            "name": "sac",
            "agent_steps_per_update": _SAC_AGENT_STEPS_PER_UPDATE,
            **common,
            "replay_size": given.buffer_size,
            "warmup": max(given.buffer_init_steps, given.batch_size),
            "agent_steps_per_gradient": given.steps_per_update,
            "tau": given.tau,
            "temperature": given.init_entcoef,
        }
    return {
        "name": trainer.trainer_type,
        "agent_steps_per_update": given.buffer_size,
        **common,
        "epochs": given.num_epoch,
        "entropy": schedule(given.beta_schedule, given.beta, _LAST_ENTROPY),
        "clip": schedule(given.epsilon_schedule, given.epsilon, _LAST_CLIP),
        "gae_lambda": given.lambd,
        "horizon": trainer.time_horizon,
    }


def _reward_block(trainer: Trainer, name: str, signal: LearnedSignal) -> dict[str, Any]:
    """Return a member of `intrinsic_rewards`. It takes as many gradient steps as in ML-Agents."""
    given, network = trainer.hyperparameters, signal.network
    if trainer.trainer_type == "sac":
        steps = given.reward_signal_steps_per_update or given.steps_per_update
        epochs = min(given.batch_size / steps, _MOST_EPOCHS)
    else:
        epochs = given.num_epoch
    block = {
        "name": name,
        "weight": signal.strength,
        "gamma": signal.gamma,
        "normalize": False,
        "hidden": [network.hidden_units] * max(1, network.num_layers),
        "learning_rate": signal.learning_rate,
        "minibatch_size": given.batch_size,
        "epochs": epochs,
    }
    if isinstance(signal, Gail):
        block |= {"demonstrations": signal.demo_path, "use_actions": signal.use_actions}
        block["vail"] = signal.use_vail
    return block | {"limit": 1} if name == "curiosity" else block


def _cloning_block(trainer: Trainer, given: Cloning) -> dict[str, Any]:
    rate = trainer.hyperparameters.learning_rate * given.strength
    line = {"start": rate, "end": 0, "over": given.steps, "unit": "agent_steps"}
    return {
        "demonstrations": given.demo_path,
        "learning_rate": line if given.steps else rate,
        "epochs": given.num_epoch or _CLONING_EPOCHS,
        "samples": given.samples_per_update or None,
        "minibatch_size": given.batch_size or trainer.hyperparameters.batch_size,
    }


def self_play_block(given: SelfPlay) -> dict[str, Any]:
    """Return the spec's `self_play` block for a behaviour's."""
    return {
        "save_every": given.save_steps,
        "team_change": given.team_change or 5 * given.save_steps,
        "swap_every": given.swap_steps,
        "window": given.window,
        "latest": given.play_against_latest_model_ratio,
        "initial_elo": given.initial_elo,
    }
