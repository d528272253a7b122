"""The names that a Unity game's policies and events get."""

from harness.spec.blocks.environment import UnitySpec
from harness.spec.blocks.learning import PoliciesSpec
from harness.spec.patterns import first_match
from harness.spec.quantities import as_name


def policy_for_behaviour(
    env: UnitySpec, policies: PoliciesSpec, name: str, team: int
) -> str | None:
    """Return the policy that plays a behaviour, or None if the spec does not train it."""
    names = (name, f"{name}?team={team}")
    if not first_match(dict.fromkeys(env.behaviours, True), *names):
        return None
    if isinstance(policies.sharing, dict):
        return first_match(policies.sharing, *names)
    labels = {"shared": "shared", "by_role": name, "by_team": f"{name}-team{team}"}
    return as_name(labels[policies.sharing])
