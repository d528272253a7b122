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
# Of the evaluations during training.
VIDEOS = "videos"


@dataclass(frozen=True)
class StoredEvaluation:
    folder: Path
    data: dict[str, Any]

    @property
    def entries(self) -> list[dict[str, Any]]:
        return list(self.data.get("scenarios", []))

    def video(self, entry: Mapping[str, Any]) -> Path | None:
        file = self.folder / Path(entry.get("video") or "none").name
        return file if file.is_file() else None


class EvaluationFiles:
    """Each has a folder of its own, so it needs no lock and can be made while the run trains."""

    def __init__(self, homes: Iterable[Path]) -> None:
        now = datetime.datetime.now(datetime.UTC)
        self._made = now.isoformat(timespec="microseconds")
        name = f"{now:%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        self.storages = [Storage(home / EVALUATIONS / name) for home in homes]

    def write_results(self, data: Mapping[str, Any]) -> None:
        self.write(RESULTS, formats.encode_json({"made": self._made, **data}))

    def write(self, name: str, content: bytes) -> None:
        for storage in self.storages:
            storage.write(name, content)

    def add_episodes(self, records: Iterable[Mapping[str, Any]]) -> None:
        content = formats.encode_lines(records)
        for storage in self.storages:
            storage.append("episodes.jsonl", content)


def evaluations_in(home: Path) -> list[StoredEvaluation]:
    """Oldest first."""
    found, parent = [], Storage(home / EVALUATIONS)
    for folder in [parent.child(name) for name in parent.names()]:
        if folder.exists(RESULTS):
            with contextlib.suppress(DamagedError):
                data = formats.decode_json(folder.read(RESULTS), folder.root / RESULTS)
                found.append(StoredEvaluation(folder.root, data))
    return sorted(found, key=lambda each: str(each.data.get("made")))
