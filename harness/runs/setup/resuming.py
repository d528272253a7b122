"""The checkpoint that a run resumes from, and whether anything is left to do after it."""

from harness.data.plan import Plan
from harness.data.trial_result import RunOutcome
from harness.errors import InputError
from harness.metrics.run_state import RunState
from harness.planning import warm_start
from harness.rollout.adapters.kind import kind_of
from harness.store import run_folder
from harness.store.checkpoints import Checkpoint, TrainingState
from harness.store.run_folder import RunFolder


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
    inherited = run.inherited.latest()[0]
    if checkpoint and inherited and inherited.snapshot.env_steps == checkpoint.snapshot.env_steps:
        return inherited, problems
    return checkpoint, problems


def already_met(plan: Plan, run: RunFolder, start: TrainingState) -> RunOutcome | None:
    """Return the outcome of a run that meets a stop criterion at `start`, or else None."""
    state = RunState(plan.spec, list(plan.policies), start.progress)
    summary = run.summary()
    if summary.get("env_steps") == start.env_steps:
        # Time can run out between two updates, after the last checkpoint.
        state.counters.seconds = max(state.counters.seconds, summary.get("seconds", 0))
    stop = state.stop()
    return RunOutcome("finished", stop.reason, stop.criterion) if stop else None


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
    must_export = kind_of(plan.spec.env).exports_with_checkpoints
    is_exported = not must_export or run.exports().keys() >= plan.policies.keys()
    return is_exported and run.summary().get("status") == "finished"
