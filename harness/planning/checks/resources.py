"""Checks the numbers of runners and learners against the game, the update and the machine."""

import math
from collections.abc import Iterator

from harness.data.plan import Plan
from harness.planning import hooks
from harness.planning.room import BYTES_PER_PROCESS, Room, replay_bytes
from harness.rollout.adapters.kind import kind_of
from harness.spec import machine
from harness.spec.blocks.running import FaultsSpec
from harness.spec.machine import has_bfloat16
from harness.spec.model import Spec
from harness.spec.resolving import Phase
from harness.text import counted


def problems(phase: Phase, spec: Spec) -> Iterator[str]:
    """Yield a problem if an update cannot be shared between so many games or workers."""
    resources = spec.resources
    if (spec.algorithm.env_steps_per_update or math.inf) < resources.env_count:
        yield phase.problem(
            "algorithm.env_steps_per_update",
            f"must be at least {resources.env_count}, one for each environment.",
        )
    for key, algorithm in spec.blocks("algorithm").items():
        if algorithm.minibatch_size < resources.learner_count:
            text = f"must be at least {resources.learner_count}, one row for each learner."
            yield phase.problem(f"{key}.minibatch_size", text)


def replay_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem if the replay buffers' observations alone are more than the run may have."""
    needed = replay_bytes(plan.spec, plan)
    if needed > (memory := machine.memory_bytes()):
        yield phase.problem(
            "algorithm.replay_size",
            f"the replay buffers need {needed / 2**30:,.1f} GB, and this machine has "
            f"{memory / 2**30:.1f} GB. Lower it, to at most half of what fits.",
        )


def for_the_game(spec: Spec) -> tuple[Spec, list[str]]:
    """Return the spec with one worker if the game has one copy, and a sentence if that is news."""
    resources = spec.resources
    if resources.learner_count == 1 or not kind_of(spec.env).is_single_instance:
        return spec, []
    note = (
        f"The Editor is a single player, so one learner trains, and not {resources.learner_count}."
    )
    return _changed(spec, learners=1, gpus=min(resources.gpus, 1.0)), [note]


def without_threads(spec: Spec) -> tuple[Spec, list[str]]:
    """Make processes of runners that cannot be threads, and say so.

    This is no problem, since a run that was sized for threads may go on in other ways.
    """
    resources = spec.resources
    if not resources.runner_threads:
        return spec, []
    if not kind_of(spec.env).can_run_in_threads:
        reason = "it needs Melting Pot's compiled engine"
    elif resources.runners > resources.learner_count and (code := hooks.runner_code(spec)):
        reason = f"threads would share any random generator that {code} uses"
    else:
        return spec, []
    note = f"resources.runner_threads is not used, because {reason}. The runners are processes."
    return _changed(spec, runner_threads=False), [note]


def for_resuming(spec: Spec, room: Room) -> tuple[Spec, list[str]]:
    """Lower the workers and threads that a run had on a larger machine, and say so."""
    resources = spec.resources
    notes: list[str] = []
    if room.is_cluster:
        return spec, notes
    # Fewer workers save memory only if they can take in the others' runners.
    can_merge = resources.runner_threads and not resources.gpus
    if can_merge and resources.learner_count > room.processes:
        counts = range(1, min(room.processes, room.cores) + 1)
        fewer = max(count for count in counts if resources.runner_count % count == 0)
        spec = _changed(spec, learners=fewer, runners=resources.runner_count)
        notes.append(
            f"This machine's memory does not hold {resources.learner_count} learners, "
            f"so the run goes on with {fewer}."
        )
    if (resources.threads or 0) > room.threads:
        spec = _changed(spec, threads=room.threads)
        notes.append(
            f"Each learner goes on with {counted(room.threads, 'thread')}, as this process may "
            f"not use {resources.threads}."
        )
    return spec, notes


def _changed(spec: Spec, **resources: object) -> Spec:
    return spec.model_copy(update={"resources": spec.resources.model_copy(update=resources)})


def warnings_about(plan: Plan, local: bool, on_cluster: bool) -> Iterator[str]:
    """Yield a warning for runners that are added, and for more than this machine has room for."""
    spec, resources = plan.spec, plan.spec.resources
    workers, cores = resources.learner_count, machine.available_cores()
    if 0 < resources.runners < workers:
        yield f"Each learner needs a runner, so there are {workers} and not {resources.runners}."
    has_own_timeout = spec.faults.hang_timeout != FaultsSpec().hang_timeout
    if local and has_own_timeout and not kind_of(spec.env).notices_hangs:
        yield "faults.hang_timeout has no effect on this game with --local."
    if local or on_cluster:
        return
    sharing = {"learners": workers, "runners": resources.runner_processes}
    sharing["threads of learners"] = workers * (resources.threads or 1)
    if name := next((name for name, count in sharing.items() if count > cores), None):
        count = sharing[name]
        yield f"{count} {name} share {cores} cores. They all run, but fewer would be as fast."
    processes = workers + resources.runner_processes
    if processes * BYTES_PER_PROCESS > machine.memory_bytes():
        yield (
            f"{processes} learners and runners may not fit into this machine's "
            f"{machine.memory_bytes() / 2**30:.1f} GB. Lower --num-learners or --num-workers."
        )


def unused_gpu(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a warning if a GPU is asked for, and neither plays nor learns."""
    path = plan.path
    if phase.spec.resources.gpus and not plan.spec.resources.gpus:
        yield (
            "The GPU is not used, as this machine's cores would finish these small updates sooner. "
            "Larger ones suit it, as in clean_up_gpu. To use it anyway, set env.device to where "
            "the games are to play: cuda or cpu."
        )
    elif plan.spec.resources.gpus and path.device == "cpu" and not path.device_games:
        yield (
            "The GPU is not used, as a core takes these small gradient steps faster. To use it, "
            "raise algorithm.minibatch_size" + ", or set env.device: cuda" * bool(plan.engine) + "."
        )


def slow_precision(plan: Plan, on_cluster: bool) -> Iterator[str]:
    """Yield a warning if bfloat16 is asked for where it makes learning slower."""
    spec = plan.spec
    if plan.path.device != "cpu" or all(
        b.precision == "float32" for b in spec.blocks("algorithm").values()
    ):
        return
    if on_cluster or not has_bfloat16():
        whose = "the cluster's CPUs have" if on_cluster else "this CPU has"
        yield (
            f"algorithm.precision: bfloat16 is many times slower than float32 unless {whose} "
            "AVX-512 BF16 or AMX" + ("." if on_cluster else ", which it does not appear to.")
        )
    elif plan.path.arrays and plan.path.kernels:
        yield (
            "algorithm.precision: bfloat16 does without the compiled learner, which is usually "
            "faster for a network of hidden layers and an LSTM."
        )
