"""The results folder of `mlagents-learn`: its checkpoints, and how far it had come."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError

_LATEST = "checkpoint.pt"
_STATUS = Path("run_logs", "training_status.json")


@dataclass(frozen=True)
class MlAgentsResults:
    """A whole run of `mlagents-learn`, one behaviour's folder in it, or one `.pt` file."""

    path: Path

    def checkpoints(self) -> dict[str, Path]:
        """Return each behaviour's newest checkpoint, by the behaviour's name."""
        if self.path.suffix.lower() == ".pt":
            return {self.path.absolute().parent.name: self.path} if self.path.is_file() else {}
        if own := _newest(self.path):
            return {self.path.absolute().name: own}
        folders = sorted(self.path.glob("*/"))
        return {folder.name: file for folder in folders if (file := _newest(folder))}

    def status(self, key: str) -> dict[str, Any]:
        """Return `lesson_num` by parameter or `elo` by behaviour, or nothing after a crash."""
        file = self.path / _STATUS
        try:
            entries = json.loads(file.read_bytes()).items() if file.exists() else ()
            return {name: float(entry[key]) for name, entry in entries if key in entry}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{file} is damaged: {error}. Move it away to begin the lessons and ratings anew."
            ) from None


def _newest(folder: Path) -> Path | None:
    if (folder / _LATEST).is_file():
        return folder / _LATEST
    numbered = {file.stem.rpartition("-")[2]: file for file in folder.glob("*-*.pt")}
    steps = max(filter(str.isdecimal, numbered), key=int, default=None)
    return numbered[steps] if steps else None
