"""Finds the saved weights that a folder and `latest`, `best`, `all` or some env steps name.

Guests, `init_from`, `evaluate`, `export`, `play` and the functions that load policies all use it.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

from harness.errors import InputError
from harness.spec import yaml_text
from harness.spec.draft import Draft
from harness.spec.quantities import ALL, parse_count, parse_weights
from harness.store import remote
from harness.store.checkpoints import EXPERIENCE, name_of
from harness.store.formats import ArrayFile
from harness.store.run_folder import SPEC, RunFolder

_MOST_LISTED = 24


@dataclass(frozen=True)
class SavedWeights:
    """One run's policies at one point of its training."""

    # The run, or its last phase that has saved any, and the name of the run's own folder.
    run: RunFolder
    run_name: str
    # `latest`, `best`, or the env steps of a checkpoint that exists.
    which: str
    # Whether it was found in a folder of seeds or trials.
    is_of_several: bool = False

    @property
    def checkpoint(self) -> int | None:
        """The env steps of its checkpoint, if it is one."""
        return int(self.which) if self.which.isdecimal() else None

    @property
    def name(self) -> str:
        """What tells it from the others of its folder, such as `seed-0@128000`."""
        return self.run_name if self.checkpoint is None else f"{self.run_name}@{self.which}"

    def policy_names(self) -> list[str]:
        """Return its policies. A checkpoint lacks those that the game reported only later."""
        if self.checkpoint is None:
            return self.run.policy_names()
        return self.run.checkpoints.policies_at(self.checkpoint)

    def read(self, policy: str) -> ArrayFile:
        """Return a policy's weights. Raise `InputError` if they are missing or damaged."""
        return self.run.policy(policy).read_weights(self.which)


def find(place: str | os.PathLike[str], weights: object = "latest") -> list[SavedWeights]:
    """Return all the weights that are named, of a run or of each run in a folder of several."""
    folder = RunFolder(remote.fetch(remote.locate(place)))
    found = [
        SavedWeights(trained, run.path.resolve().name, which, run is not folder)
        for run in trained_runs_in(folder) or [folder]
        if (trained := _last_trained(run))
        for which in choices_in(trained, weights)
    ]
    if not found:
        problem = "has saved no policy yet" if folder.exists() else "is not a run's folder"
        raise InputError(f"{place} {problem}. Name a folder that holds `policies`.")
    return found


def only(found: Sequence[SavedWeights], hint: str = "") -> SavedWeights:
    """Return the one result of `find`. If there are several, raise `InputError` with the hint."""
    first, *others = found
    if not others:
        return first
    if (runs := len({each.run for each in found})) > 1:
        problem = f"The folder holds {runs} runs, but one is needed. Name one, such as "
        problem += str(first.run.path)
    else:
        problem = f"`{ALL}` names {len(found)} checkpoints, but one is needed. {first.run.path} "
        problem += f"has kept {_listed([each.which for each in found])}"
    raise InputError(f"{problem}. {hint}".rstrip())


def trained_runs_in(folder: RunFolder) -> list[RunFolder]:
    """Return the seeds or trials that have saved a policy, so that the rest hold nothing up."""
    return list(filter(_last_trained, folder.members()))


def choices_in(run: RunFolder, weights: object) -> list[str]:
    """Return `latest` or `best`, or else the env steps of the run's checkpoints that are named."""
    try:
        wanted = parse_weights(weights)
    except ValueError as error:
        raise InputError(f"`weights` {error}") from None
    if wanted != ALL and not wanted.isdecimal():
        return [wanted]
    remote.fetch(run.path / "checkpoints", without=[EXPERIENCE, "*.safetensors", "state.json"])
    if not (kept := [str(int(name)) for name in run.checkpoints.completed()]):
        raise InputError(f"{run.path} has kept no checkpoint. Take its latest or best weights.")
    if wanted == ALL:
        return kept
    later = next((each for each in kept if int(each) >= int(wanted)), None)
    if later and (later == wanted or _was_written_for(run, int(later), int(wanted))):
        return [later]
    raise InputError(
        f"{run.path} has no checkpoint at {int(wanted):,} env steps. It has kept {_listed(kept)}. "
        "To keep more, train with checkpoints.every_env_steps, and without checkpoints.keep."
    )


def _listed(names: Sequence[str]) -> str:
    """Return the names for a message. Of very many, it has the first and the last."""
    if len(names) > _MOST_LISTED:
        half = _MOST_LISTED // 2
        names = [*names[:half], f"{len(names) - 2 * half:,} more", *names[-half:]]
    return ", ".join(names)


def _last_trained(run: RunFolder) -> RunFolder | None:
    return next((each for each in [run, *reversed(run.phases())] if each.policy_names()), None)


def _was_written_for(run: RunFolder, checkpoint: int, env_steps: int) -> bool:
    """Return whether a spec asked for a checkpoint at `env_steps`, and this later one is that.

    A checkpoint is written only at the end of an update, so one for 250k may be at 253,952.
    """
    with contextlib.suppress(InputError, ValueError):
        spec = Draft(
            yaml_text.read_file(run.path / "checkpoints" / name_of(checkpoint) / SPEC).data
        )
        if spec.get("stop", "env_steps") == env_steps:
            return True
        every = parse_count(spec.get("checkpoints", "every_env_steps"))
        is_next = env_steps % every == 0 and checkpoint < env_steps + every
        return is_next and run.checkpoints.is_milestone(checkpoint) and env_steps > 0
    return False
