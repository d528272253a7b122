"""`checkpoints/<env steps>/`: the state that a run resumes from.

A checkpoint's manifest is written last, and the checkpoint counts only once that exists.
"""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.metrics.records import RunStateData
from harness.store import formats, soundness
from harness.store.formats import Arrays, DamagedError, NewerFormatError
from harness.store.storage import Content, Storage, StorageError, pieces_of

MANIFEST = "manifest.json"
# The stored name of an algorithm's `aux_modules`, for their arrays and their Adam state.
AUX_PREFIX = "helpers"
EXPERIENCE = "experience"
# A replay buffer is large, so only so many of the latest checkpoints keep that folder.
_WITH_EXPERIENCE = 2
# If the newest is damaged, resuming uses the one before.
_LATEST_KEPT = 3
_STATE = "state.json"
_SPEC = "spec.yaml"


@dataclass(frozen=True)
class PolicyState:
    """One policy's weights, and the other arrays that its training needs."""

    weights: Arrays
    # Adam's state, as `<parameter>/<moment>`. Empty before the first update.
    optimizer: Arrays = field(default_factory=dict)
    # The networks that only training needs, such as a central critic.
    aux_modules: Arrays = field(default_factory=dict)
    # Self-play's snapshots, by the policy's agent steps when each was taken.
    pool: dict[int, Arrays] = field(default_factory=dict)
    # Its reward models and its reward normaliser, with their optimisers, as `<label>/<key>`.
    rewards: Arrays = field(default_factory=dict)
    # The `state` of a user's algorithm, if it keeps any.
    user_state: Arrays = field(default_factory=dict)

    def to_arrays(self) -> Arrays:
        """Return all the arrays in one mapping, under the keys of the stored file."""
        tables = {
            "weights": self.weights,
            "optimizer": self.optimizer,
            AUX_PREFIX: self.aux_modules,
            "rewards": self.rewards,
            "user_state": self.user_state,
        }
        tables |= {f"pool/{taken_at}": weights for taken_at, weights in self.pool.items()}
        return {
            f"{prefix}/{key}": array
            for prefix, table in tables.items()
            for key, array in table.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "PolicyState":
        """Return the state that `to_arrays` gave these arrays for."""
        pool_steps = sorted({int(key.partition("/")[0]) for key in with_prefix("pool/", arrays)})
        return cls(
            with_prefix("weights/", arrays),
            with_prefix("optimizer/", arrays),
            with_prefix(f"{AUX_PREFIX}/", arrays),
            {taken_at: with_prefix(f"pool/{taken_at}/", arrays) for taken_at in pool_steps},
            with_prefix("rewards/", arrays),
            with_prefix("user_state/", arrays),
        )


@dataclass(frozen=True)
class TrainingState:
    """A run's state between two updates."""

    policies: dict[str, PolicyState]
    progress: RunStateData
    # `RunState.scores`: what each policy's weights are ranked by.
    scores: dict[str, float | None]
    # Each policy's network and spaces, as in its `policy.json`.
    descriptions: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def env_steps(self) -> int:
        """The env steps that the run had taken."""
        return int(self.progress["counters"]["env_steps"])


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read and verified."""

    path: Path
    snapshot: TrainingState
    # The spec that was in force, as YAML.
    spec: str
    # The checksums of the files in its `experience` folder, which are read only to resume.
    experience_digests: dict[str, str] = field(default_factory=dict)

    def experience(self) -> dict[str, bytes]:
        """Return the files in its `experience` folder, or raise `InputError`."""
        folder = Storage(self.path / EXPERIENCE)
        files = {file: folder.read(file) for file in self.experience_digests}
        for file, content in files.items():
            if _digest(content) != self.experience_digests[file]:
                raise DamagedError(folder.root / file, "it does not match its checksum")
        return files


class Checkpoints:
    """A folder of checkpoints, each named by its env steps."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # What `prune` has seen of each checkpoint that it has kept. A manifest never changes.
        self._kept: dict[str, dict[str, Any]] = {}

    def names(self) -> list[str]:
        """Return the checkpoints' names, oldest first, including incomplete ones."""
        return sorted((name for name in self._storage.names() if name.isdecimal()), key=int)

    def completed(self) -> list[str]:
        """Return the names of the checkpoints that have a manifest, oldest first."""
        return [name for name in self.names() if self._storage.child(name).exists(MANIFEST)]

    def save(
        self,
        training_state: TrainingState,
        spec: str,
        is_milestone: bool = False,
        experience: Mapping[str, Content] | None = None,
    ) -> Path:
        """Write a checkpoint, unless one exists at these env steps, and return its folder.

        A milestone is one that the user asked for by step, or the last of a finished run.
        `experience` are files without which the checkpoint is still whole.
        """
        name = name_of(training_state.env_steps)
        folder = self._storage.child(name)
        if folder.exists(MANIFEST):
            return folder.root
        run_state = {
            "progress": training_state.progress,
            "descriptions": training_state.descriptions,
        }
        files = {_SPEC: spec.encode(), _STATE: formats.encode_json(run_state, indent=None)}
        for policy, state in training_state.policies.items():
            content = formats.encode_arrays(state.to_arrays(), {"policy": policy})
            files[f"{policy}.safetensors"] = content
        manifest = {
            "env_steps": training_state.env_steps,
            "scores": training_state.scores,
            "is_milestone": is_milestone,
            "sha256": {file: _digest(content) for file, content in files.items()},
            EXPERIENCE: {file: _digest(content) for file, content in (experience or {}).items()},
        }
        try:
            for file, content in files.items():
                folder.write(file, content)
            for file, pieces in (experience or {}).items():
                folder.child(EXPERIENCE).write(file, pieces)
            folder.write(MANIFEST, formats.encode_json(manifest))
        except StorageError:
            with contextlib.suppress(StorageError):
                self._storage.remove(name)
            raise
        return folder.root

    def load(self, name: str) -> Checkpoint:
        """Read a checkpoint and verify its checksums. Raise `InputError` if it is unusable."""
        folder = self._storage.child(name)
        manifest = self._manifest(name)
        policies = {each: _read_policy(folder, manifest, each) for each in manifest["scores"]}
        state = formats.decode_json(_read(folder, manifest, _STATE), folder.root / _STATE, "state")
        training_state = TrainingState(
            policies, state["progress"], manifest["scores"], state["descriptions"]
        )
        spec = _read(folder, manifest, _SPEC).decode()
        return Checkpoint(folder.root, training_state, spec, manifest.get(EXPERIENCE, {}))

    def policy_at(self, env_steps: int, policy: str) -> tuple[Arrays, float | None]:
        """Return one policy's weights and score from a checkpoint, or raise `InputError`."""
        name = name_of(env_steps)
        manifest = self._manifest(name)
        state = _read_policy(self._storage.child(name), manifest, policy)
        return state.weights, manifest["scores"].get(policy)

    def policies_at(self, env_steps: int) -> list[str]:
        """Return the names of a checkpoint's policies, or raise `InputError`."""
        return sorted(self._manifest(name_of(env_steps))["scores"])

    def is_milestone(self, env_steps: int) -> bool:
        """Return whether a checkpoint was saved as a milestone, or raise `InputError`."""
        return bool(self._manifest(name_of(env_steps)).get("is_milestone"))

    def latest(self) -> tuple[Checkpoint | None, list[str]]:
        """Return the newest usable checkpoint, if any, and the problem with each newer one."""
        problems: list[str] = []
        for name in reversed(self.names()):
            try:
                return self.load(name), problems
            except NewerFormatError:
                raise
            except InputError as error:
                problems.append(str(error))
        return None, problems

    def latest_digests(self) -> dict[str, str]:
        """Return the SHA-256 of each policy's file in the newest checkpoint, if there is one."""
        for manifest in reversed(self._manifests().values()):
            return {name: manifest["sha256"][f"{name}.safetensors"] for name in manifest["scores"]}
        return {}

    def best(self, policy: str, since: int) -> Checkpoint | None:
        """Return the usable checkpoint after `since` env steps where a policy scored highest."""
        for name in _ranked(self._manifests(), policy, since):
            with contextlib.suppress(InputError):
                return self.load(name)
        return None

    def set_aside_after(self, env_steps: int, elsewhere: Storage) -> None:
        """Free the names of the checkpoints beyond the point from which a run resumes.

        One that has a manifest was found damaged, and is kept as `<name>.damaged`. If it has none,
        or that name is taken, it moves `elsewhere`.
        """
        for name in self.names():
            if int(name) <= env_steps:
                continue
            damaged = f"{name}.damaged"
            if self._storage.child(name).exists(MANIFEST) and not self._storage.exists(damaged):
                self._storage.rename(name, damaged)
            else:
                self._storage.move(name, elsewhere)

    def prune(self, keep: int | None, since: int = 0) -> None:
        """Delete all but the latest, the milestones, and each policy's best after `since` steps.

        `keep` limits both the latest and the milestones. Without it, all milestones stay.
        """
        names = self.names()
        manifests = self._manifests(names, self._kept)
        milestones = [name for name, manifest in manifests.items() if manifest.get("is_milestone")]
        kept = {*list(manifests)[-(keep or _LATEST_KEPT) :], *milestones[-(keep or 0) :]}
        # One whose manifest cannot be read may be a milestone.
        unread = set(names) - manifests.keys()
        kept |= {name for name in unread if self._storage.child(name).exists(MANIFEST)}
        for policy in {policy for manifest in manifests.values() for policy in manifest["scores"]}:
            kept.update(_ranked(manifests, policy, since)[:1])
        for name in set(names) - kept:
            # One that is in use goes the next time, and is no reason to end the run.
            with contextlib.suppress(StorageError):
                self._storage.child(name).remove(MANIFEST)
                self._storage.remove(name)
        for name in list(manifests)[:-_WITH_EXPERIENCE]:
            with contextlib.suppress(StorageError):
                if manifests[name].get(EXPERIENCE):
                    self._storage.child(name).remove(EXPERIENCE)
                    manifests[name][EXPERIENCE] = {}
        self._kept = {name: manifest for name, manifest in manifests.items() if name in kept}

    def _manifests(
        self, names: Sequence[str] | None = None, known: Mapping[str, Any] | None = None
    ) -> dict[str, dict[str, Any]]:
        manifests = {}
        for name in names or self.names():
            with contextlib.suppress(InputError):
                manifests[name] = (known or {}).get(name) or self._manifest(name)
        return manifests

    def _manifest(self, name: str) -> dict[str, Any]:
        folder = self._storage.child(name)
        if not folder.exists(MANIFEST):
            raise InputError(f"Checkpoint {folder.root} was never completed.")
        manifest = formats.decode_json(folder.read(MANIFEST), folder.root / MANIFEST)
        if not all(isinstance(manifest.get(key), dict) for key in ("sha256", "scores")):
            raise DamagedError(folder.root / MANIFEST, "it does not list the files and policies")
        return manifest


def name_of(env_steps: int) -> str:
    """Return the name of the checkpoint at these env steps."""
    return f"{env_steps:012d}"


def _ranked(manifests: Mapping[str, Mapping[str, Any]], policy: str, since: int) -> list[str]:
    """Return the checkpoints after `since` env steps in which a policy has a score, best first."""
    scores = {name: manifest["scores"].get(policy) for name, manifest in manifests.items()}
    rivals = [(s, name) for name, s in scores.items() if s is not None and int(name) > since]
    return [name for _, name in sorted(rivals, reverse=True)]


def _read(folder: Storage, manifest: Mapping[str, Any], file: str) -> bytes:
    if not folder.exists(file):
        raise DamagedError(f"Checkpoint {folder.root}", f"{file} is missing")
    content = folder.read(file)
    if _digest(content) != manifest["sha256"].get(file):
        raise DamagedError(f"Checkpoint {folder.root}", f"{file} does not match its checksum")
    return content


def _read_policy(folder: Storage, manifest: Mapping[str, Any], policy: str) -> PolicyState:
    file = f"{policy}.safetensors"
    arrays = formats.decode_arrays(_read(folder, manifest, file), folder.root / file).arrays
    if problem := soundness.non_finite(arrays):
        raise DamagedError(f"Checkpoint {folder.root}", f"in {file}, {problem}")
    return PolicyState.from_arrays(arrays)


def _digest(content: Content) -> str:
    digest = hashlib.sha256()
    for piece in pieces_of(content):
        digest.update(piece)
    return digest.hexdigest()


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose keys have this prefix, with the prefix removed."""
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}
