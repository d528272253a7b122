"""Finds the policies that a phase starts from: those of `init_from`, or of the phase before."""

from harness.planning import warm_start
from harness.planning.mlagents_start import MlAgentsStart, is_mlagents_start
from harness.planning.warm_start import WarmStart
from harness.spec.resolving import Phase
from harness.store.run_folder import RunFolder


def start_of(
    run: RunFolder | None, phases: list[Phase], index: int
) -> WarmStart | MlAgentsStart | None:
    """Return the policies that a phase starts from, if there are any."""
    if is_mlagents_start(phases[index].spec.init_from):
        return MlAgentsStart(phases[index])
    source = _predecessor(run, phases, index)
    return None if source is None else WarmStart(phases[index], source)


def _predecessor(run: RunFolder | None, phases: list[Phase], index: int) -> RunFolder | None:
    """Return the run whose policies a phase starts from: its `init_from`, or the phase before."""
    init = phases[index].spec.init_from
    if init is not None and init.run:
        spec = phases[index].spec
        seeds = range(spec.seed, spec.seed + (spec.seeds or 0))
        substrate = getattr(spec.env, "substrate", None)
        parents = [warm_start.parent_of_seed(init.run, seed, substrate) for seed in seeds]
        parents = parents or [init.run]
        # Each must be there.
        first, *_ = (warm_start.find_source(each, init.weights) for each in dict.fromkeys(parents))
        return first
    if index == 0 or run is None:
        return None
    return warm_start.find_source(
        str(phase_before(run, phases, index).path), init.weights if init else "latest"
    )


def phase_before(run: RunFolder, phases: list[Phase], index: int) -> RunFolder:
    """Return the folder of the phase that comes before the one at `index`."""
    return run.phase(index - 1, str(phases[index - 1].name))
