"""`evaluations/<time>/`: one evaluation's scores, episodes and videos."""

import contextlib
import datetime
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.store import formats
from harness.store.formats import DamagedError
from harness.store.storage import Storage

EVALUATIONS = "evaluations"
RESULTS = "results.json"
# The folder for the videos of the evaluations during training.
VIDEOS = "videos"


@dataclass(frozen=True)
class StoredEvaluation:
    """An evaluation's folder, and the contents of its results.json."""

    folder: Path
    data: dict[str, Any]

    @property
    def entries(self) -> list[dict[str, Any]]:
        """Each scenario's scores."""
        return list(self.data.get("scenarios", []))

    @property
    def is_of_checkpoint(self) -> bool:
        """Whether a checkpoint played, and not the run's latest or best weights."""
        return str(self.data.get("weights")).isdecimal()

    def has_players_of(self, other: "StoredEvaluation") -> bool:
        """Return whether the two played the same weights in the same way."""
        keys = ("weights", "env_steps", "greedy")
        return all(self.data.get(key) == other.data.get(key) for key in keys)

    def video(self, entry: Mapping[str, Any]) -> Path | None:
        """Return the video file of one of `entries`, or None if there is none."""
        file = self.folder / Path(entry.get("video") or "none").name
        return file if file.is_file() else None


class EvaluationFiles:
    """The writer of one evaluation, with a copy under each of the given folders.

    Each evaluation has a new folder, so it needs no lock and can be written while the run trains.
    """

    def __init__(self, output_dirs: Iterable[Path]) -> None:
        now = datetime.datetime.now(datetime.UTC)
        self._made = now.isoformat(timespec="microseconds")
        name = f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self.storages = [Storage(parent / EVALUATIONS / name) for parent in output_dirs]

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


def evaluations_in(run_path: Path) -> list[StoredEvaluation]:
    """Return the readable evaluations of a run or a sweep, oldest first."""
    found = []
    parent = Storage(run_path / EVALUATIONS)
    for folder in [parent.child(name) for name in parent.names()]:
        if folder.exists(RESULTS):
            with contextlib.suppress(DamagedError):
                content = folder.read(RESULTS)
                data = formats.decode_json(content, folder.root / RESULTS, "evaluation")
                found.append(StoredEvaluation(folder.root, data))
    return sorted(found, key=lambda evaluation: str(evaluation.data.get("made")))
