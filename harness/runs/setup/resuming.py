"""The checkpoint that a run resumes from, and whether anything is left to do after it."""

import dataclasses
from typing import cast

from harness.data.experience import Experience
from harness.data.plan import ON_DEVICE, Plan
from harness.data.trial_result import RunOutcome
from harness.errors import InputError
from harness.metrics.env_settings import env_settings_at
from harness.metrics.records import MetricsLine
from harness.metrics.run_state import RunState
from harness.planning import warm_start
from harness.rollout.adapters.kind import exports_with_checkpoints
from harness.runs.setup import spec_changes
from harness.spec.blocks.environment import VariantSpec
from harness.spec.model import Spec
from harness.store import run_folder
from harness.store.checkpoints import Checkpoint, TrainingState
from harness.store.run_folder import RunFolder
from harness.store.superseded import SUPERSEDED
from harness.text import counted


def starting_point(run: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest whole checkpoint, and what is wrong with any that were passed over.

    If PBT has given the run another trial's state at that env step, return that state instead.
    """
    # Each of these refuses a newer format, which must happen before anything is written.
    run.summary()
    for name in (run_folder.METRICS, run_folder.EPISODES):
        run.check_log_format(name)
    checkpoint, problems = run.checkpoints.latest()
    if checkpoint is None and run.policy_names():
        raise InputError(
            " ".join([*problems, f"{run.path} has no whole checkpoint to resume from."])
            + " --init-from starts a new run from its policies."
        )
    saved = checkpoint.snapshot.env_steps if checkpoint else 0
    if isinstance(reached := run.summary().get("env_steps"), int) and reached > saved:
        problems.append(
            f"The run had come to {reached:,} env steps. It goes back to {saved:,}, as it has no "
            f"later checkpoint. What came after that moves to {run.path / SUPERSEDED}."
        )
    lines = run.storage.lines(run_folder.METRICS)
    if count := sum(line.endswith(b"\n") and b'"env_steps"' not in line for line in lines):
        problems.append(
            f"{counted(count, 'damaged line')} of {run_folder.METRICS} will be ignored."
        )
    inherited = run.inherited.latest()[0]
    if checkpoint and inherited and inherited.snapshot.env_steps == checkpoint.snapshot.env_steps:
        return inherited, problems
    return checkpoint, problems


def state_to_resume(
    plan: Plan, checkpoint: Checkpoint, is_other_game: bool = False
) -> TrainingState:
    """Return the checkpoint's state. In another game or task, its results are forgotten.

    They would otherwise decide the best weights, the final return and the targets of the new one.
    """
    snapshot = checkpoint.snapshot
    old, new = spec_changes.spec_of(checkpoint), plan.spec
    if not is_other_game and _task(old, snapshot) == _task(new, snapshot):
        return snapshot
    state = RunState(new, list(snapshot.policies), snapshot.progress)
    state.forget_results()
    return dataclasses.replace(snapshot, progress=state.to_data(), scores=state.scores())


def _task(spec: Spec, snapshot: TrainingState) -> object:
    """Return the settings that a resumed run may change, and that its returns depend on."""
    state = RunState(spec, [], snapshot.progress)
    now = env_settings_at(spec, state.lesson_indices, state.counters)
    changes = now.env and now.env.model_dump(include=set(VariantSpec.model_fields))
    return now.parameters, changes, spec.population


def experience_for(plan: Plan, checkpoint: Checkpoint) -> tuple[Experience, list[str]]:
    """Return what was in play at a checkpoint, as far as it fits the plan, and lines about it."""
    if not checkpoint.snapshot.env_steps:
        return Experience(), []
    anew = "The games begin new episodes"
    try:
        experience = Experience.from_files(checkpoint.experience())
    except InputError as error:
        return Experience(), [f"{error} {anew}, and any replay buffer starts empty."]
    if not experience.in_play:
        return experience, [f"{anew}, and any replay buffer starts empty."]
    old, new = spec_changes.spec_of(checkpoint), plan.spec
    if _layout_of_rows(old) != _layout_of_rows(new):
        return Experience(), [f"{anew}, and no samples are kept, as their form has changed."]
    places = [ON_DEVICE in (each or ()) for each in experience.in_play["runners"]]
    has_other_runners = places != [plan.path.device_games] * new.resources.runner_count
    if _layout_of_games(old) != _layout_of_games(new) or has_other_runners:
        experience = experience.without_games()
    rest = "All else goes on from the checkpoint."
    was, now = (spec.resources.learner_count for spec in (old, new))
    if was != now:
        rest = f"With {counted(now, 'learner')} in place of {was}, other minibatches are drawn."
    if was != now and experience.replay:
        experience = Experience(experience.in_play | {"buffers": [], "given": {}})
        rest += " Each had its own replay buffers, so these start empty, and warm up again."
    if experience.has_games:
        return experience, ["The games go on where they were.", *[rest] * (was != now)]
    return experience, [f"{anew}. {rest}"]


def _layout_of_rows(spec: Spec) -> object:
    """Return the settings that decide which columns the samples have."""
    return (
        [
            (each.signals.keys(), each.max_lag, each.takes_global_state)
            for each in spec.blocks("algorithm").values()
        ],
        [each.sequence_length for each in spec.blocks("network").values()],
        spec.runner_code(),
    )


def _layout_of_games(spec: Spec) -> object:
    """Return the settings that decide which games there are, and who can be in them."""
    resources = spec.resources
    players = spec.population and spec.population.model_dump(
        include={"guests", "slots", "min_learners"}
    )
    snapshots = not spec.self_play, not spec.league
    return resources.runner_count, resources.envs_per_runner, spec.env, players, snapshots


def already_met(plan: Plan, run: RunFolder, start: TrainingState) -> RunOutcome | None:
    """Return the outcome of a run that meets a stop criterion at `start`, or else None."""
    state = RunState(plan.spec, list(plan.policies), start.progress)
    summary = run.summary()
    if summary.get("env_steps") == start.env_steps:
        # Time can run out between two updates, after the last checkpoint.
        state.counters.seconds = max(state.counters.seconds, summary.get("seconds", 0))
    stop = state.stop()
    return RunOutcome("finished", stop.reason, stop.criterion) if stop else None


def unevaluated_line(plan: Plan, run: RunFolder, last: TrainingState) -> MetricsLine | None:
    """Return the last line of metrics, if the run was stopped during its closing evaluation."""
    if not plan.spec.evaluation or run.summary().get("status") == "finished":
        return None
    lines = (
        line for line in run.records(run_folder.METRICS) if line["env_steps"] == last.env_steps
    )
    line = next(lines, None)
    return None if line is None or "evaluation" in line else cast(MetricsLine, line)


def has_final_files(plan: Plan, run: RunFolder, last: TrainingState) -> bool:
    """Return whether a finished run has all the files that follow its last checkpoint.

    A kill after that checkpoint can leave it without its policies, exports or final summary.
    """
    try:
        warm_start.stored_policies(run)
        for policy in map(run.policy, plan.policies):
            policy.read_weights("best")
            if policy.read_weights("latest").notes["env_steps"] != last.env_steps:
                return False
    except InputError:
        return False
    must_export = exports_with_checkpoints(plan.spec)
    is_exported = not must_export or run.exports().keys() >= plan.policies.keys()
    return is_exported and run.summary().get("status") == "finished"
