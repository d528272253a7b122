"""What can be refused or warned about in the `evaluation` block."""

from collections.abc import Iterator

from harness.data.plan import Plan
from harness.errors import InputError
from harness.planning import scenarios as scenario_choice
from harness.rollout.adapters.kind import kind_of
from harness.spec.resolving import Phase


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    if (rule := plan.spec.evaluation) is None:
        return
    if kind_of(plan.spec.env).is_single_instance:
        text = "needs a player of its own, and the Editor is a single one. Name a build with --env."
        yield phase.problem("evaluation", text)
    if rule.video and (problem := kind_of(plan.spec.env).why_no_video()):
        yield phase.problem("evaluation.video", problem)
    try:
        if all(reasons := list(_skipped(plan).values())):
            yield phase.problem("evaluation.scenarios", f"none can be played. {reasons[0]}")
    except InputError as error:
        yield phase.problem("evaluation", str(error))


def warnings_about(plan: Plan) -> Iterator[str]:
    skipped = _skipped(plan) if plan.spec.evaluation else {}
    for reason in dict.fromkeys(filter(None, skipped.values())):
        names = [name for name, own in skipped.items() if own == reason]
        yield f"Evaluation skips {', '.join(names)}. {reason}"


def _skipped(plan: Plan) -> dict[str, str | None]:
    assert plan.spec.evaluation is not None
    chosen = scenario_choice.choose(plan.spec.evaluation.scenarios, plan)
    models = scenario_choice.find_models(plan.spec.evaluation.bots, chosen)
    return {name: scenario_choice.why_skipped(each, plan, models) for name, each in chosen.items()}
