"""How many runners and environments a new Melting Pot run gets, where its spec does not say."""

import dataclasses

from harness.spec import machine
from harness.spec.resolving import Phase

_BYTES_PER_RUNNER = 10**9
_BYTES_BESIDE_RUNNERS = 2 * 10**9
# With less of an update for each environment, most advantages would rest on the critic alone.
_ENV_STEPS_PER_ENV = 128
# Further engines in one process lose more in the CPU's cache than larger batches gain.
_MOST_ENVS_PER_RUNNER = 4


def sized(phase: Phase, has_the_machine: bool) -> Phase:
    """Seeds and trials share the machine, and a cluster's size is not this machine's."""
    spec, resources = phase.spec, phase.spec.resources
    if spec.env.kind != "meltingpot" or not spec.algorithm.env_steps_per_update:
        return phase
    given = resources.model_fields_set
    most_envs = spec.algorithm.env_steps_per_update // _ENV_STEPS_PER_ENV
    if has_the_machine and "runners" not in given:
        room = (machine.memory_bytes() - _BYTES_BESIDE_RUNNERS) // _BYTES_PER_RUNNER
        runners = min(machine.available_cores(), room, most_envs // resources.envs_per_runner)
        resources = resources.model_copy(update={"runners": max(1, runners)})
    # One game would give each policy's forward pass a single row.
    if spec.policies.sharing == "independent" and "envs_per_runner" not in given:
        envs = min(_MOST_ENVS_PER_RUNNER, most_envs // resources.runner_count)
        resources = resources.model_copy(update={"envs_per_runner": max(1, envs)})
    return dataclasses.replace(phase, spec=spec.model_copy(update={"resources": resources}))
