"""A spec joined with its environment's description: who plays with which network."""

from collections.abc import Mapping
from dataclasses import dataclass

from envs.description import AgentId
from harness.errors import RunError
from harness.metrics.targets import matching
from harness.policy.description import PolicyDescription
from harness.spec.model import Spec


@dataclass(frozen=True)
class Plan:
    spec: Spec
    policies: Mapping[str, PolicyDescription]
    # For the agents that the environment declares.
    assignment: Mapping[AgentId, str]
    teams: Mapping[AgentId, str]
    event_names: tuple[str, ...]
    episode_length: int
    # How often the run has been started before. Seeds depend on it.
    attempt: int = 0
    # Where the starting process finds modules, so that workers find the user's code too.
    search_path: tuple[str, ...] = ()

    @property
    def frozen(self) -> set[str]:
        patterns = self.spec.policies.frozen
        return {name for pattern in patterns for name in matching(pattern, self.policies)}

    def policy_for(self, agent: AgentId) -> str:
        if agent in self.assignment:
            return self.assignment[agent]
        sharing = self.spec.policies.sharing
        policy = "shared" if sharing == "shared" else None
        if isinstance(sharing, dict):
            policy = mapped_policy(sharing, agent)
        if policy not in self.policies:
            raise RunError(
                f"The agent {agent!r} has no policy, as it is not in the environment's "
                "`possible_agents`. List it there, or match it by a pattern in policies.sharing."
            )
        return str(policy)


def mapped_policy(mapping: Mapping[str, str], agent: AgentId) -> str | None:
    return next((policy for key, policy in mapping.items() if matching(key, [str(agent)])), None)
