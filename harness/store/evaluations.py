"""`evaluations/<time>/`: one evaluation's scores, episodes and videos."""

import contextlib
import dataclasses
import datetime
import hashlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from envs.cache import cache_root
from harness.errors import InputError
from harness.spec.blocks.reporting import OWN
from harness.store import formats, remote
from harness.store.formats import Arrays, DamagedError
from harness.store.run_folder import RunFolder
from harness.store.storage import Storage

EVALUATIONS = "evaluations"
RESULTS = "results.json"
# The folder for the videos of the evaluations during training.
VIDEOS = "videos"


class Weights(TypedDict):
    """What identifies the weights of a run's policies."""

    # By policy: how far they were trained.
    env_steps: dict[str, int]
    # None for a script, and where it is not known.
    checksum: str | None


class SideRecord(Weights):
    """One who played in an evaluation: a run's policies, or a script. None stands for unknown."""

    label: str
    # The last parts of the run's path, and the `id` in its summary.
    place: str | None
    run_id: str | None
    # `latest`, `best` or a checkpoint's env steps. A script has none.
    weights: str | None
    # The lesson that its game was at.
    lesson: str | dict[str, str] | None
    # The SHA-256 of each file of the user's code as it was played, and those that training had not.
    code: Mapping[str, str] | None
    changed_code: Sequence[str]
    # The fork or the build that was played, and whether training had another.
    game: Mapping[str, Any] | None
    is_other_game: bool
    # For a partner: the keys in which its own game differs from the one that was played.
    game_differences: Sequence[str]
    # The ids of the runs that were its guests in training.
    partners: Sequence[str] | None


def weights_record(policies: Mapping[str, Arrays], env_steps: Mapping[str, int]) -> Weights:
    """Return what identifies these policies' weights."""
    arrays = {f"{policy}/{k}": v for policy, own in policies.items() for k, v in own.items()}
    return {"env_steps": dict(env_steps), "checksum": formats.checksum(arrays)}


def script_record(
    label: str, code: Mapping[str, str] | None = None, game: Mapping[str, Any] | None = None
) -> SideRecord:
    """Return what identifies a script, which has neither weights nor a run."""
    return {
        "env_steps": {},
        "checksum": None,
        "weights": None,
        "place": None,
        "lesson": None,
        "label": label,
        "run_id": None,
        "code": dict(code or {}),
        "changed_code": [],
        "game": game,
        "is_other_game": False,
        "game_differences": [],
        "partners": [],
    }


def describe_game(game: Mapping[str, Any] | None) -> str:
    """Return a fork's or a build's name, with enough of its digest to tell it from a namesake."""
    if game is None:
        return "the published game"
    return f"{game['name']} {game['digest'][:6]}" if game["digest"] else str(game["name"])


def describe_played(side: SideRecord, only_changes: bool = False) -> list[str]:
    """Return a phrase for a side's fork or build, and for each file that training did not have."""
    is_named = side["is_other_game"] or (side["game"] and not only_changes)
    code = side["code"] or {}
    files = [f"changed {name} {code.get(name, '')[:6]}".rstrip() for name in side["changed_code"]]
    return [describe_game(side["game"]), *files] if is_named else files


def describe_cut(max_length: int | None) -> str:
    """Return the phrase for episodes that were cut off."""
    return "episodes cut off" + (f" at {max_length:,} env steps" if max_length else "")


@dataclasses.dataclass(frozen=True)
class StoredEvaluation:
    """An evaluation's folder, and the contents of its results.json."""

    folder: Path
    data: dict[str, Any]
    # The folder of the run or the sweep that it belongs to.
    owner: Path

    @property
    def entries(self) -> list[dict[str, Any]]:
        """Each scenario's scores."""
        return list(self.data.get("scenarios", []))

    @property
    def is_of_checkpoint(self) -> bool:
        """Whether a checkpoint played, and not the run's latest or best weights."""
        return str(self.data.get("weights")).isdecimal()

    @property
    def sides(self) -> list[SideRecord]:
        """Who played: the run, then its partner, or all the runs of a cross-play."""
        return list(self.data["sides"])

    def qualified_name(self, entry: Mapping[str, Any]) -> str:
        """Return an entry's scenario, with whatever sets it apart from a plain evaluation."""
        side = self.sides[0]
        marks = [
            "best weights" if side["weights"] == "best" else "",
            "greedy" if self.data["greedy"] else "",
            describe_cut(self.data["max_length"]) if entry["cut_short"] else "",
            "exploiter" if entry.get("is_exploiter") else "",
            *([] if entry["scenario"].startswith(OWN) else describe_played(side)),
        ]
        text = ", ".join(filter(None, marks))
        return f"{entry['scenario']} ({text})" if text else str(entry["scenario"])

    def video(self, entry: Mapping[str, Any]) -> Path | None:
        """Return the video file of one of `entries`, or None if there is none."""
        file = self.folder / Path(entry.get("video") or "none").name
        return file if file.is_file() else None


class EvaluationFiles:
    """The writer of one evaluation, with a copy under each of the given folders.

    Each evaluation has its own folder, so it needs no lock and can be written as the run trains.
    """

    def __init__(self, output_dirs: Iterable[Path]) -> None:
        now = datetime.datetime.now(datetime.UTC)
        self._made = now.isoformat(timespec="microseconds")
        name = f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self.storages = [Storage(parent / EVALUATIONS / name) for parent in output_dirs]

    def divert(self, run_path: Path, place: Path) -> None:
        """Put a read-only run's copy under `place`, and note that in the user's cache."""
        for index, root in enumerate([storage.root for storage in self.storages]):
            if root.parents[1] == run_path:
                self.storages[index] = moved = Storage(place / EVALUATIONS / root.name)
                _notes_on(run_path).write(root.name, remote.shown(moved.root).encode())

    def write_results(self, data: Mapping[str, Any]) -> None:
        """Write results.json, with the time at which the evaluation began."""
        self.write(RESULTS, formats.encode_json({"made": self._made, **data}))

    def write(self, name: str, content: bytes) -> None:
        """Write a file into each copy."""
        for storage in self.storages:
            storage.write(name, content)

    def add_episodes(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Append episodes' records to episodes.jsonl in each copy."""
        content = formats.encode_lines(records)
        for storage in self.storages:
            storage.append("episodes.jsonl", content)


def read_evaluation(folder: Storage) -> StoredEvaluation:
    """Return the evaluation in a folder."""
    data = formats.decode_json(folder.read(RESULTS), folder.root / RESULTS, "evaluation")
    return StoredEvaluation(folder.root, data, folder.root.parents[1])


def evaluations_in(run_path: Path) -> list[StoredEvaluation]:
    """Return the readable evaluations in the folder of a run or a sweep, oldest first."""
    parent = Storage(run_path / EVALUATIONS)
    return _readable([parent.child(name) for name in parent.names()], run_path)


def evaluations_of(run_path: Path) -> list[StoredEvaluation]:
    """Return `evaluations_in`, and those that this user stored elsewhere as it was read-only."""
    parent, notes = Storage(run_path / EVALUATIONS), _notes_on(run_path)
    folders = {name: parent.child(name) for name in parent.names()}
    for name in set(notes.names()) - set(folders):
        with contextlib.suppress(InputError):
            folders[name] = Storage(remote.fetch(remote.locate(notes.read(name).decode())))
    return _readable(folders.values(), run_path)


def _readable(folders: Iterable[Storage], owner: Path) -> list[StoredEvaluation]:
    found = []
    for folder in folders:
        if folder.exists(RESULTS):
            with contextlib.suppress(DamagedError):
                found.append(dataclasses.replace(read_evaluation(folder), owner=owner))
    return sorted(found, key=lambda evaluation: str(evaluation.data.get("made")))


def _notes_on(run_path: Path) -> Storage:
    """Return the folder that says where a read-only run's evaluations are, with a file for each."""
    place = remote.url_of(run_path) or run_path.resolve()
    # With the id, a later run in the same place does not take them for its own.
    run = f"{place} {RunFolder(run_path).summary().get('id')}"
    return Storage(cache_root() / "read-only" / hashlib.sha256(run.encode()).hexdigest()[:32])
