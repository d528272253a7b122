"""What a run is about to do, in words."""

from harness.data.plan import Plan
from harness.metrics.run_state import describe_criteria
from harness.rollout.adapters.kind import kind_of


def describe_plan(plan: Plan) -> list[str]:
    spec = plan.spec
    lines = [f"{spec.name} stops at the first of: {'; '.join(describe_criteria(spec))}."]
    if spec.inference:
        lines.append(f"Nothing is learned, and actions are {spec.inference}.")
    return [*lines, *kind_of(spec.env).describe(plan)]
