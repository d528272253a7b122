"""What a run is about to do, in words."""

from harness.data.plan import Plan
from harness.metrics.run_state import describe_criteria
from harness.rollout.adapters.unity.checks import expected_policies


def describe_plan(plan: Plan) -> list[str]:
    spec = plan.spec
    lines = [f"{spec.name} stops at the first of: {'; '.join(describe_criteria(spec))}."]
    if spec.inference:
        lines.append(f"Nothing is learned, and actions are {spec.inference}.")
    if spec.env.kind != "unity":
        sizes = {name: list(plan.assignment.values()).count(name) for name in plan.policies}
        policies = [
            f"{name} ({count} agent{'s' * (count != 1)}{', frozen' * plan.is_frozen(name)})"
            for name, count in sizes.items()
        ]
        return [*lines, f"Policies: {', '.join(policies)}."]
    count, names = spec.resources.env_count, expected_policies(plan)
    game = f"{count} player{'s' * (count != 1)} of {spec.env.path}"
    policies = names or [
        f"one for each behaviour{' and team' * (spec.policies.sharing == 'by_team')}"
    ]
    return [
        *lines,
        f"Game: {game if spec.env.path else 'the Unity Editor, once this says to press Play'}.",
        f"Policies: {', '.join(policies)}.",
    ]
