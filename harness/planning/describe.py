"""Describes a run to the user before it starts."""

from harness.data.plan import Plan
from harness.metrics.run_state import describe_criteria
from harness.rollout.adapters.kind import kind_of


def describe_plan(plan: Plan) -> list[str]:
    """Return the lines that say when the run stops and who plays."""
    spec = plan.spec
    lines = [f"{spec.name} stops at the first of: {'; '.join(describe_criteria(spec))}."]
    if spec.inference:
        lines.append(f"Nothing is learned, and actions are {spec.inference}.")
    if plan.engine_note:
        lines.append(plan.engine_note)
    return [*lines, *kind_of(spec.env).describe(plan)]
