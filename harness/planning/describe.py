"""Describes a run to the user before it starts."""

from harness.data.plan import Plan
from harness.metrics.run_state import describe_criteria
from harness.rollout.adapters.kind import kind_of
from harness.text import counted


def describe_plan(plan: Plan) -> list[str]:
    """Return the lines that say when the run stops and who plays."""
    spec = plan.spec
    lines = [f"{spec.name} stops at the first of: {'; '.join(describe_criteria(spec))}."]
    if spec.inference:
        lines.append(f"Nothing is learned, and actions are {spec.inference}.")
    if names := spec.substrates:
        others = f"The first is {names[0]}:" if names[1:] else f"That is {names[0]}:"
        lines.append(f"It has a run for each seed of {counted(len(names), 'substrate')}. {others}")
    for name, members in plan.guests.items():
        if len(members) > 1:
            first, *_, last = members
            lines.append(f"The guest {name} has {len(members)} members: {first} to {last}.")
    if plan.engine_note:
        lines.append(plan.engine_note)
    return [*lines, *kind_of(spec.env).describe(plan), *filter(None, [plan.idle_note])]


def describe_path(plan: Plan) -> list[str]:
    """Return the lines that say how the run is carried out, and why."""
    path, resources = plan.path, plan.spec.resources
    # Each of a group's runs is sized for its own settings, and RLlib has no workers of ours.
    if plan.spec.is_group or plan.spec.algorithm.is_stock:
        return list(path.reasons)
    workers, runners = resources.learner_count, resources.runner_count
    games = counted(resources.env_count, "game")
    playing = counted(workers * path.playing_threads, "thread")
    if path.runner_processes:
        playing = f"{runners:,} runner process{'es' * (runners > 1)}"
    playing = f"on {counted(workers, 'GPU')}" if path.device_games else f"in {playing}"
    learning = counted(path.threads, "thread") if path.device == "cpu" else "a GPU"
    learner = "each worker" if workers > 1 else "it"
    because = f", because {plan.workers_note}" if plan.workers_note else ""
    return [
        f"It has {counted(workers, 'worker')}{because}.",
        f"It plays {games} {playing}, and {learner} learns on {learning}.",
        *path.reasons,
    ]
