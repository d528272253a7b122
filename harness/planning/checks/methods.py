"""Builds a user's algorithm and reward models once, and tries the export that a game depends on."""

import contextlib
import inspect
from collections.abc import Iterator

import gymnasium as gym

from envs.description import ACTION_MASK
from envs.errors import describe_exception
from harness.data.plan import Plan
from harness.errors import InputError
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.named import NamedSettings
from harness.spec.resolving import Phase


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each of the user's classes that lacks a method or cannot be built."""
    if not plan.spec.learner_code():
        return
    lacking = [
        phase.problem(key, f"'{part.name}' must have the method {name}.")
        for key, block in plan.spec.blocks("algorithm").items()
        for part in block.parts
        for name in _missing_methods(part)
    ]
    yield from lacking or _construction_problems(phase, plan)


def export_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each of the user's networks that the game's engine could not load.

    The game's spaces are not known yet. A network that cannot be built for these made-up ones is
    tried when the game connects.
    """
    if not kind_of(plan.spec.env).exports_with_checkpoints:
        return
    for key, network in plan.spec.blocks("network").items():
        if not network.users_class:
            continue
        # These import torch.
        from harness.exporting import to_onnx
        from harness.policy.network import PolicyNetwork, arrays_of
        from harness.policy.user_network import with_traits

        observations = gym.spaces.Dict(
            {"obs_0": gym.spaces.Box(-1, 1, (8,)), ACTION_MASK: gym.spaces.MultiBinary(2)}
        )
        description = PolicyDescription.for_spaces(
            network, observations, gym.spaces.Discrete(2), is_for_unity=True
        )
        weights = None
        with contextlib.suppress(InputError):
            description = with_traits(description) if network.module else description
            weights = arrays_of(PolicyNetwork(description))
        try:
            if weights is not None and not description.traits.has_messages:
                to_onnx(description, weights)
        except InputError as error:
            yield phase.problem(key, str(error))


def _missing_methods(settings: NamedSettings) -> list[str]:
    from harness.algorithms.rewards.base import RewardModel

    found = settings.load_class()
    if inspect.isabstract(found):
        return sorted(found.__abstractmethods__)
    return ["reward"] if getattr(found, "reward", None) is RewardModel.reward else []


def _construction_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    import torch

    from harness.algorithms.learner_info import LearnerInfo
    from harness.algorithms.registry import policies_by_instance
    from harness.algorithms.rewards.base import RewardModel
    from harness.policy.inputs import Spaces
    from harness.policy.network import PolicyNetwork

    learner = LearnerInfo(
        torch.device("cpu"),
        global_state_shape=plan.global_state_shape,
        teams=plan.agent_teams,
        descriptions=dict(plan.policies),
    )
    for policies in policies_by_instance(plan.spec, plan.policies):
        settings = plan.spec.algorithm_for(policies[0])
        spaces = Spaces.of(plan.policies[policies[0]], plan.global_state_shape)
        for part in filter(lambda part: part.is_users, settings.parts):
            try:
                with torch.random.fork_rng(devices=[]):
                    if part is settings:
                        networks = {name: PolicyNetwork(plan.policies[name]) for name in policies}
                        made = part.load_class()(part, networks, learner)
                    else:
                        made = part.load_class()(part, spaces)
            except Exception as error:
                text = f"the constructor of '{part.name}' raised {describe_exception(error)}."
                yield phase.problem("algorithm", text)
                continue
            if not hasattr(made, "spec"):
                text = f"the constructor of '{part.name}' must call super().__init__."
                yield phase.problem("algorithm", text)
            elif getattr(type(made), "loss", None) is RewardModel.loss and any(
                each.requires_grad for each in made.parameters()
            ):
                text = f"'{part.name}' has parameters, so it must have the method loss."
                yield phase.problem("algorithm.intrinsic_rewards", text)
