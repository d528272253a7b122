"""Gives each agent a policy, and each policy a description."""

import dataclasses
import re

from envs.description import AgentId, EnvDescription, team_indices
from envs.errors import suggest
from harness.errors import InputError, refuse
from harness.metrics.env_settings import shown_preferences
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.patterns import first_match, is_pattern, matching
from harness.spec.quantities import as_name
from harness.spec.resolving import Phase

_KEY = "policies.sharing"

Pools = dict[str, tuple[str, ...]]


def assign(phase: Phase, env: EnvDescription) -> tuple[dict[AgentId, str], Pools]:
    """Return `Plan.assignment` and `Plan.pools`. An agent that only bots play adds no policy."""
    learning = {a: space for a, space in env.observation_spaces.items() if a not in env.bot_slots}
    shared = _share(phase, dataclasses.replace(env, observation_spaces=learning))
    assignment = {agent: shared.get(agent, next(iter(shared.values()))) for agent in env.agents}
    if (size := phase.spec.policies.pool) is None:
        return assignment, {}
    pools = {name: tuple(f"{name}_{n}" for n in range(size)) for name in shared.values()}
    return (
        {agent: pools[name][0] for agent, name in assignment.items()},
        {member: pool for pool in pools.values() for member in pool},
    )


def _share(phase: Phase, env: EnvDescription) -> dict[AgentId, str]:
    """Return the name of each agent's policy, as `policies.sharing` chooses it."""
    sharing = phase.spec.policies.sharing
    if isinstance(sharing, dict):
        return _by_mapping(phase, env, sharing)
    if sharing == "by_team" and (teamless := [a for a in env.agents if a not in env.teams]):
        raise InputError(
            phase.problem(
                _KEY,
                f"the agent {teamless[0]!r} has no team. Give the environment `agent_teams`, "
                "or use by_role or a mapping from agents to policies.",
            )
        )
    labels = {
        agent: {
            "shared": "shared",
            "independent": str(agent),
            # PettingZoo's games, and many others, name their agents role_0, role_1, ...
            "by_role": str(env.roles.get(agent, re.sub(r"[_-]?\d+$", "", str(agent)) or "agent")),
            "by_team": str(env.teams.get(agent)),
        }[sharing]
        for agent in env.agents
    }
    names: dict[str, str] = {}
    for label in dict.fromkeys(labels.values()):
        name = as_name(label)
        # A policy's name is also a folder's, and some file systems ignore case.
        while name.lower() in map(str.lower, names.values()):
            name += "_"
        names[label] = name
    return {agent: names[label] for agent, label in labels.items()}


def describe_policies(
    phase: Phase, env: EnvDescription, assignment: dict[AgentId, str], pools: Pools
) -> dict[str, PolicyDescription]:
    """Return each policy's description. Refuse spaces that its network cannot take or share."""
    policies: dict[str, PolicyDescription] = {}
    played = [(a, name) for a, own in assignment.items() for name in pools.get(own, [own])]
    for agent, name in played:
        try:
            description = PolicyDescription.for_spaces(
                phase.spec.network_for(name),
                env.observation_spaces[agent],
                env.action_spaces[agent],
                env.agents,
                style=phase.spec.algorithm_for(name).needs.policy_style,
            )
        except ValueError as error:
            raise InputError(phase.problem("env", f"the agent {agent!r}: {error}")) from None
        if policies.setdefault(name, description) != description:
            first = next(other for other, its in played if its == name)
            raise InputError(
                phase.problem(
                    _KEY,
                    f"{first!r} and {agent!r} have different spaces, so they cannot share the "
                    f"policy '{name}'. Use by_role, independent or a mapping.",
                )
            )
    mismatches = [_network_mismatch(phase, policy) for policy in policies.values()]
    refuse([problem for problem in mismatches if problem])
    for name, policy in policies.items():
        policy = policy.model_copy(update={"preferences": shown_preferences(phase.spec, name)})
        policies[name] = _with_traits(phase, env, policy)
    return policies


def _with_traits(phase: Phase, env: EnvDescription, policy: PolicyDescription) -> PolicyDescription:
    """Return the description with what a user's whole network says about itself."""
    if not policy.network.module:
        return policy
    from harness.policy.user_network import with_traits  # It imports torch.

    indices = team_indices(env.teams)
    teams = [indices[env.teams.get(agent)] for agent in env.agents]
    try:
        return with_traits(policy, env.global_state_shape, teams)
    except InputError as error:
        raise InputError(phase.problem("network.module", str(error))) from None


def _by_mapping(phase: Phase, env: EnvDescription, mapping: dict[str, str]) -> dict[AgentId, str]:
    """Give each agent the policy of the first key that matches it. Refuse keys that do nothing."""
    assignment = {a: policy for a in env.agents if (policy := first_match(mapping, str(a)))}
    names = list(map(str, env.agents))
    problems = []
    for key, policy in mapping.items():
        # A pattern may be meant for agents that appear later, if their policy's spaces are known.
        for_later = policy in assignment.values() and is_pattern(key)
        if not matching(key, names) and not for_later:
            problems.append(f"'{key}' matches no agent. {suggest(key, names)}")
        elif policy not in assignment.values():
            problems.append(f"earlier keys take every agent of '{key}'. Move it up.")
    if left_out := [str(agent) for agent in env.agents if agent not in assignment]:
        problems.append(f"no policy for {', '.join(left_out)}. Add them, or a last key '*'.")
    refuse([phase.problem(_KEY, problem) for problem in problems])
    return assignment


def _network_mismatch(phase: Phase, policy: PolicyDescription) -> str | None:
    """Return a problem if the network has layers that the observations do not suit."""
    network = policy.network
    if network.conv and not policy.images and not network.is_adaptive:
        return phase.problem(
            "network", "has conv layers, but no observation is an image. Use kind mlp or lstm."
        )
    if network.attention and not policy.entity_parts and not network.is_adaptive:
        text = "no observation has the shape rows × features. Set it to 0."
        return phase.problem("network.attention", text)
    if problem := policy.why_no_cells():
        return phase.problem("network.cells", problem)
    if image := policy.too_small_image():
        remedy = kind_of(phase.spec.env).small_image_remedy
        return phase.problem(
            "network",
            f"{image.name} is {image.shape[0]}×{image.shape[1]} pixels, too small for these "
            f"conv layers. {remedy}, or use smaller kernels and strides.",
        )
    return None
