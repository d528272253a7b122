"""Writes checkpoints, models and losses with Unity's own trainer, into the folder that it is given.

It runs in a process of its own, with `mlagents` on its path. It never opens a connection.
"""

import functools
import sys
from pathlib import Path

import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers import settings
from mlagents.trainers.buffer import AgentBuffer, BufferKey
from mlagents.trainers.model_saver.torch_model_saver import TorchModelSaver
from mlagents.trainers.poca.optimizer_torch import TorchPOCAOptimizer
from mlagents.trainers.policy.torch_policy import TorchPolicy
from mlagents.trainers.ppo.optimizer_torch import TorchPPOOptimizer
from mlagents.trainers.sac.optimizer_torch import TorchSACOptimizer
from mlagents.trainers.torch_entities.agent_action import AgentAction
from mlagents.trainers.torch_entities.components.bc.module import BCModule
from mlagents.trainers.torch_entities.components.reward_providers import (
    curiosity_reward_provider,
    gail_reward_provider,
    rnd_reward_provider,
)
from mlagents.trainers.torch_entities.networks import SharedActorCritic, SimpleActor
from mlagents.trainers.trainer.trainer_utils import lambda_return
from mlagents.trainers.trajectory import ObsUtil
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType
from mlagents_envs.base_env import DimensionProperty as Axis

from tests.harness.importing.cases import CASES, STEPS, observations_for, team_batch

OPTIMIZERS = {"ppo": TorchPPOOptimizer, "poca": TorchPOCAOptimizer, "sac": TorchSACOptimizer}
AXES = {
    1: (Axis.NONE,),
    2: (Axis.VARIABLE_SIZE, Axis.NONE),
    3: (Axis.NONE, Axis.TRANSLATIONAL_EQUIVARIANCE, Axis.TRANSLATIONAL_EQUIVARIANCE),
}


def behaviour_of(case):
    kinds = [ObservationType(index in case.goals) for index in range(len(case.shapes))]
    shapes = [(each[2], *each[:2]) if len(each) == 3 else each for each in case.shapes]
    sensors = [ObservationSpec(s, AXES[len(s)], k, "") for s, k in zip(shapes, kinds, strict=True)]
    return BehaviorSpec(sensors, ActionSpec(case.continuous, case.branches))


@torch.no_grad()
def disturb(*modules):
    """Move all weights off their first values, as training would."""
    for parameter in (each for module in modules for each in module.parameters()):
        if parameter.requires_grad:
            parameter += torch.randn_like(parameter) * 0.3 / parameter[0].numel() ** 0.5


def channels_first(arrays):
    return [torch.tensor(each.transpose(0, 3, 1, 2) if each.ndim == 4 else each) for each in arrays]


def save_run(folder, case):
    """Save a checkpoint and its model. Return the policy, and its optimiser with the critics."""
    options = settings.RunOptions.from_dict({"behaviors": {case.behaviour: case.block()}})
    trainer = options.behaviors[case.behaviour]
    is_sac = case.trainer == "sac"
    arguments = {"conditional_sigma": is_sac, "tanh_squash": is_sac}
    arguments |= {"stream_names": ["extrinsic"]} if case.shared_critic else {}
    actor = SharedActorCritic if case.shared_critic else SimpleActor
    policy = TorchPolicy(0, behaviour_of(case), trainer.network_settings, actor, arguments)
    optimizer = OPTIMIZERS[case.trainer](policy, trainer)
    networks = [policy.actor, optimizer.q_network if is_sac else optimizer.critic]
    disturb(*networks)
    buffer = AgentBuffer()
    for index, values in enumerate(channels_first(observations_for(case, seed=1))):
        buffer[ObsUtil.get_name_at(index)].extend(2 * values.numpy() + 0.5)
    for module in dict.fromkeys(each for network in networks for each in network.modules()):
        if type(module).__name__ == "ObservationEncoder":
            module.update_normalization(buffer)
    policy.set_step(STEPS)
    saver = TorchModelSaver(trainer, str(folder / case.behaviour))
    saver.register(policy)
    saver.register(optimizer)
    saver.save_checkpoint(case.behaviour, STEPS)
    return policy, optimizer


def critics_values(case, optimizer):
    """Return the critic's values, or for SAC the first twin's, on `observations_for`."""
    seen = channels_first(observations_for(case))
    if case.trainer == "sac":
        actions = torch.full((len(seen[0]), case.continuous), 0.5)
        return optimizer.q_network.q1_network(seen, actions)[0]["extrinsic"]
    memories = torch.zeros(1, len(seen[0]), optimizer.critic.memory_size)
    seen = [seen] if case.trainer == "poca" else seen
    return optimizer.critic.critic_pass(seen, memories)[0]["extrinsic"]


def losses(case, policy, optimizer):
    """Return each method's numbers on `team_batch`, and the weights of the reward models."""
    seen, discrete, continuous, rewards = team_batch()
    tensors = [[torch.tensor(each[:-1])] for each in seen]
    actions = [
        AgentAction(torch.tensor(numbers), list(torch.tensor(choices).T))
        for choices, numbers in zip(discrete, continuous, strict=True)
    ]
    values = optimizer.critic.critic_pass(tensors)[0]["extrinsic"].detach().numpy()
    returns = lambda_return(rewards, values, 0.9, 0.8, 0.0)
    found = {"returns": returns, "values": values}
    baselines = optimizer.critic.baseline(tensors[0], (tensors[1:], actions[1:]))[0]
    found["baselines"] = baselines["extrinsic"]

    batch = AgentBuffer()
    batch[ObsUtil.get_name_at(0)].extend(seen[0, :-1])
    batch[ObsUtil.get_name_at_next(0)].extend(seen[0, 1:])
    batch[BufferKey.DISCRETE_ACTION].extend(discrete[0])
    batch[BufferKey.CONTINUOUS_ACTION].extend(continuous[0])
    batch[BufferKey.DONE].extend(np.arange(len(rewards)) == len(rewards) - 1)
    batch[BufferKey.MASKS].extend(np.ones(len(rewards)))
    specs = behaviour_of(case)
    curiosity = curiosity_reward_provider.CuriosityNetwork(specs, settings.CuriositySettings())
    found["curiosity_reward"] = curiosity.compute_reward(batch)
    forward, inverse = curiosity.compute_forward_loss(batch), curiosity.compute_inverse_loss(batch)
    found["curiosity_loss"] = 0.2 * forward + 0.8 * inverse
    rnd = rnd_reward_provider.RNDRewardProvider(specs, settings.RNDSettings())
    found["rnd_reward"] = rnd.evaluate(batch)
    models = {
        "curiosity": curiosity,
        "target": rnd._random_network,
        "predictor": rnd._training_network,
    }
    for name, flags in {"gail": {}, "vail": {"use_vail": True, "use_actions": True}}.items():
        given = settings.GAILSettings(demo_path="", **flags)
        models[name] = gail_reward_provider.DiscriminatorNetwork(specs, given)
        if flags:
            models[name]._z_sigma.data[:] = 1e-4  # Then the noise does not matter.
            models[name]._beta.data = torch.tensor(0.01)
        found[f"{name}_estimate"] = models[name].compute_estimate(batch)[0]
        _, statistics = models[name].compute_loss(batch, batch)
        found[f"{name}_loss"] = statistics["Losses/GAIL Loss"]
        found[f"{name}_penalty"] = statistics["Policy/GAIL Grad Mag Loss"]
        found[f"{name}_divergence"] = statistics.get("Losses/GAIL KL Loss", 0)

    cloning = object.__new__(BCModule)
    cloning.policy = policy
    many = 4000  # Its loss is that of sampled actions.
    repeated = AgentAction.from_buffer(batch)
    repeated = AgentAction(
        repeated.continuous_tensor.repeat(many, 1), [e.repeat(many) for e in repeated.discrete_list]
    )
    masks = torch.ones(many * len(rewards), sum(case.branches))
    sampled, outputs, _ = policy.actor.get_action_and_stats([tensors[0][0].repeat(many, 1)], masks)
    found["cloning_loss"] = cloning._behavioral_cloning_loss(
        sampled, outputs["log_probs"], repeated
    )
    found = {name: torch.as_tensor(each).detach() for name, each in found.items()}
    return found | {f"{name}_weights": dict(each.state_dict()) for name, each in models.items()}


def main(out):
    register_trainer_plugins()
    # Only the older exporter reaches down to the opset that the trainer asks for.
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    for name, case in CASES.items():
        torch.manual_seed(0)
        policy, optimizer = save_run(out / name, case)
        found = {"critic": critics_values(case, optimizer).detach()}
        found |= losses(case, policy, optimizer) if name == "poca" else {}
        torch.save(found, out / name / "expected.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
