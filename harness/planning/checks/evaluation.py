"""Checks that the `evaluation` block can be played with this game."""

from collections.abc import Iterator

from harness.data.plan import Plan
from harness.errors import InputError
from harness.planning import scenarios as scenario_choice
from harness.rollout.adapters.kind import kind_of
from harness.spec.resolving import Phase


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each part of periodic evaluation that could not run."""
    if (rule := plan.spec.evaluation) is None:
        return
    if kind_of(plan.spec.env).is_single_instance:
        text = "needs a player of its own, and the Editor is a single one. Name a build with --env."
        yield phase.problem("evaluation", text)
    if rule.video and (problem := kind_of(plan.spec.env).why_no_video()):
        yield phase.problem("evaluation.video", problem)
    try:
        if all(reasons := list(_skip_reasons(plan).values())):
            yield phase.problem("evaluation.scenarios", f"none can be played. {reasons[0]}")
    except InputError as error:
        yield phase.problem("evaluation", str(error))


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield one warning for each reason to skip scenarios."""
    skipped = _skip_reasons(plan) if plan.spec.evaluation else {}
    for reason in dict.fromkeys(filter(None, skipped.values())):
        names = [name for name, each in skipped.items() if each == reason]
        yield f"Evaluation skips {', '.join(names)}. {reason}"


def _skip_reasons(plan: Plan) -> dict[str, str | None]:
    """Return for each chosen scenario why it cannot be played, or None if it can."""
    rule = plan.spec.evaluation
    assert rule is not None
    plan = scenario_choice.with_bots_in(rule.bots, plan)
    return {
        name: scenario_choice.why_skipped(each, plan, plan.trained_agents, "evaluation.bots")
        for name, each in scenario_choice.choose(rule.scenarios, plan).items()
    }
