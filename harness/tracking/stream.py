"""Sending one run folder to one W&B run, as the folder grows."""

import contextlib
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import filelock
import wandb

from harness.redaction import for_sharing, remember
from harness.spec import yaml_text
from harness.store import formats, run_folder
from harness.store.evaluations import VIDEOS, StoredEvaluation, evaluations_in
from harness.store.formats import DamagedError
from harness.store.policies import DESCRIPTION
from harness.store.run_folder import RunFolder
from harness.tracking import connecting, names, pacing

_STATE = "state.json"
_POLL_SECONDS = 1.0
# How long to wait for the sender of an attempt that was killed a moment ago.
_LOCK_SECONDS = 15.0
_FINAL = ("return_per_capita", "return_standard_error", "return_episodes", "lessons_left")
_SCORES = ("substrate_score", "capped_substrate_score")
_STOPPED = "A run was stopped or deleted in W&B, which does not end its training. Ctrl-C does."
_COLUMNS = (
    *("scenario", "episodes", "focal_per_capita_return", "standard_error"),
    *("background_per_capita_return", "normalised_score"),
)


class Stream:
    """The sender of one run's metrics, evaluations and policies.

    `wandb/state.json` names the W&B run and records how much has been sent. It is written before
    sending, so no point is sent twice, even if the run later goes back to a checkpoint.
    """

    def __init__(
        self, folder: Path, config: dict[str, Any], reply: Callable[..., None], streams: Sized
    ) -> None:
        """`streams` has all that are under way, and so share W&B's rate limit."""
        self._streams = streams
        self._folder = RunFolder(folder)
        self._files = self._folder.storage.child("wandb")
        self._config = config
        self._reply = reply
        self._released = threading.Event()
        self._bytes_read = 0
        # The training time of the last line that was sent, and the newest line if that was not.
        self._sent_seconds = 0.0
        self._held_back: list[dict[str, Any]] = []

    def release(self) -> None:
        """Signal that the run's files are complete, so that `run` sends the rest and returns."""
        self._released.set()

    def run(self) -> None:
        """Send whatever the run writes until `release` is called. This blocks."""
        if connecting.is_disabled():
            self._reply(say="W&B records nothing, as its mode is disabled.")
            return
        self._files.root.mkdir(exist_ok=True)
        lock = filelock.FileLock(self._files.root / ".lock", timeout=_LOCK_SECONDS)
        while not lock.is_locked:
            was_released = self._released.is_set()
            try:
                lock.acquire()
            except filelock.Timeout:
                if was_released:
                    self._reply(say=f"Another process is sending {self._folder.path} to W&B.")
                    return
        try:
            try:
                self._open()
            except connecting.DeletedRunError:
                self._reply(say="This run was deleted in W&B, so it is sent again as a new one.")
                self._open(is_deleted=True)
            self._send_until_released()
        finally:
            lock.release()

    def _open(self, is_deleted: bool = False) -> None:
        stored: dict[str, Any] = {"options": self._config["defaults"]}
        if self._files.exists(_STATE):
            with contextlib.suppress(DamagedError):
                stored = formats.decode_json(self._files.read(_STATE), _STATE)
        options = {**stored["options"], **self._config["stated"]}
        # In another project it is another W&B run, which gets everything.
        has_moved = any(options.get(k) != stored["options"].get(k) for k in ("project", "entity"))
        new = {"id": uuid.uuid4().hex[:12], "env_steps": -1, "evaluations": [], "policies": {}}
        new |= {"files": 0, "files_at": 0}
        kept = {} if has_moved or is_deleted else stored
        self._state: dict[str, Any] = {**new, **kept, "options": options}
        self._save()
        spec = yaml_text.read_file(self._folder.path / run_folder.SPEC).data
        remember(spec)
        self._run, offline = connecting.open_run(
            self._config["watched"],
            lambda: self._reply(say=_STOPPED),
            id=self._state["id"],
            dir=self._folder.path,
            config=for_sharing(spec),
            allow_val_change=True,
            job_type="train",
            **for_sharing(self._state["options"]),
        )
        self._run.define_metric("*", step_metric=names.ENV_STEPS)
        # `wandb sync` would look for the policies in this copy of the run, which is gone by then.
        self._sends_policies = not (offline and self._config["is_a_copy"])
        if not self._sends_policies:
            self._reply(say="Offline and in object storage, policies do not become W&B artifacts.")
        if offline:
            self._reply(say=f"W&B records offline, as {offline}.", offline=self._run.dir)
        else:
            # The server may know of more than a copy of the state in object storage does.
            self._state["env_steps"] = max(self._state["env_steps"], self._run.step - 1)
            self._reply(say=f"W&B: {self._run.url}")

    def _send_until_released(self) -> None:
        status = None
        is_last = False
        try:
            while not is_last:
                is_last = self._released.wait(_POLL_SECONDS)
                self._send_metrics(is_last)
                self._send_evaluations(is_last)
            summary = self._folder.summary()
            status = summary.get("status")
            facts = ("status", "stop_reason", "stop_criterion", "commit")
            self._run.summary.update(for_sharing({key: summary.get(key) for key in facts}))
            final = {f"final/{k}": summary[k] for k in _FINAL if summary.get(k) is not None}
            if summary.get("seconds"):
                final["final/env_steps_per_second"] = summary["env_steps"] / summary["seconds"]
            resources = self._folder.spec_data().get("resources") or {}
            self._run.summary.update(final | {"workers": resources.get("learners") or 1})
            self._send_policies()
        finally:
            self._run.finish(exit_code=0 if status in ("finished", "interrupted") else 1)

    def _send_metrics(self, is_last: bool) -> None:
        """Send the new lines that are due. An attempt's last line always is."""
        lines = []
        for line in self._new_lines():
            if line["env_steps"] <= self._state["env_steps"]:
                self._sent_seconds = line["seconds"]
            elif pacing.is_line_due(line, self._sent_seconds, len(self._streams)):
                lines.append(line)
                self._sent_seconds, self._held_back = line["seconds"], []
            else:
                self._held_back = [line]
        if not (lines := lines + (self._held_back if is_last else [])):
            return
        rows = [names.tidy(line) | self._media(line) for line in lines]
        self._state["env_steps"] = lines[-1]["env_steps"]
        self._save()
        for line, row in zip(lines, rows, strict=True):
            self._run.log(row, step=line["env_steps"], commit=True)

    def _media(self, line: Mapping[str, Any]) -> dict[str, Any]:
        """Return the table and the videos of a line's evaluation, if it has one and is due."""
        if "evaluation" not in line:
            return {}
        env_steps, state = line["env_steps"], self._state
        folder = self._folder.path / VIDEOS
        files = {name: folder / f"{env_steps:012d}-{name}.mp4" for name in line["evaluation"]}
        files = {name: file for name, file in files.items() if file.exists()}
        if not pacing.are_files_due(1 + len(files), env_steps, state["files"], state["files_at"]):
            return {}
        state |= {"files": state["files"] + 1 + len(files), "files_at": env_steps}
        videos = {f"video/{n}": wandb.Video(str(file), format="mp4") for n, file in files.items()}
        return {**videos, "scenarios": _table(line["evaluation"].values())}

    def _new_lines(self) -> Iterator[dict[str, Any]]:
        path = self._folder.path / run_folder.METRICS
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in filter(lambda line: line.endswith(b"\n"), file):
                self._bytes_read += len(line)
                with contextlib.suppress(DamagedError):
                    yield formats.decode_json(line, path)

    def _send_evaluations(self, is_last: bool) -> None:
        """Put new evaluations into W&B's summary, as they belong to no new point of the curves."""
        evaluations = evaluations_in(self._folder.path)
        for evaluation in evaluations:
            is_ready = evaluation.entries and (is_last or evaluation.data.get("is_complete"))
            is_new = evaluation.folder.name not in self._state["evaluations"]
            if is_ready and is_new and not evaluation.is_of_checkpoint:
                self._state["evaluations"].append(evaluation.folder.name)
                self._save()
                self._run.summary.update(dict(_evaluation_values(evaluation, evaluations)))

    def _send_policies(self) -> None:
        """Log each policy's files as an artifact, unless these weights were logged before."""
        if not self._sends_policies:
            return
        for name in self._folder.policy_names():
            files = self._folder.policy(name)
            notes = files.read_weights("latest").notes
            if self._state["policies"].get(name) == notes["env_steps"]:
                continue
            # W&B allows few characters in a name, and two policies must not get the same name.
            plain = re.sub(r"[^A-Za-z0-9_.-]", lambda match: f"_{ord(match[0]):x}", name)[:100]
            artifact = wandb.Artifact(f"{plain}-{self._state['id']}", "model", metadata=notes)
            export = self._folder.exports().get(name)
            for file in set(files.storage.names()) - {DESCRIPTION}:
                artifact.add_file(str(files.storage.root / file), skip_cache=True)
            with artifact.new_file(DESCRIPTION, "wb") as description:
                description.write(formats.encode_json(_shared(files.read_description())))
            if export:
                artifact.add_file(str(export), skip_cache=True)
            self._run.log_artifact(artifact)
            self._state["policies"][name] = notes["env_steps"]
            self._save()

    def _save(self) -> None:
        self._files.write(_STATE, formats.encode_json(self._state))


def _shared(description: dict[str, Any]) -> dict[str, Any]:
    """Return policy.json without the keys and the folders in a user's network's arguments."""
    network = description["network"]
    arguments = {key: for_sharing(value) for key, value in network.items() if key.endswith("args")}
    return {**description, "network": network | arguments}


def _evaluation_values(
    evaluation: StoredEvaluation, others: Sequence[StoredEvaluation]
) -> Iterator[tuple[str, Any]]:
    """Yield the summary's keys. Unlike scores have their own, and a short one replaces no other."""
    side = evaluation.sides[0]
    alike = [each for each in others if each.sides[0]["env_steps"] == side["env_steps"]]
    played = [(each.qualified_name(e), e["episodes"]) for each in alike for e in each.entries]
    named = {for_sharing(evaluation.qualified_name(e)): e for e in evaluation.entries}
    yield "scenarios", _table(entry | {"scenario": name} for name, entry in named.items())
    if evaluation is max(reversed(alike), key=_weight_of_score) and _weight_of_score(evaluation):
        yield from ((f"final/{key}", evaluation.data.get(key)) for key in _SCORES)
    for name, entry in named.items():
        most = max(count for other, count in played if other == evaluation.qualified_name(entry))
        if 0 < entry["episodes"] == most:
            yield f"final/{name}", entry["focal_per_capita_return"]
            yield f"final_env_steps/{name}", max(side["env_steps"].values(), default=0)
        if video := evaluation.video(entry):
            yield f"video/{name}", wandb.Video(str(video), format="mp4")


def _weight_of_score(evaluation: StoredEvaluation) -> int:
    """Return the episodes for each scenario of a plain evaluation with a score, or else 0."""
    entries = evaluation.entries
    is_plain = all(evaluation.qualified_name(entry) == entry["scenario"] for entry in entries)
    has_score = evaluation.data.get("substrate_score") is not None
    return max([0, *(entry["episodes"] for entry in entries)]) if is_plain and has_score else 0


def _table(entries: Iterable[Mapping[str, Any]]) -> wandb.Table:
    rows = [[entry.get(column) for column in _COLUMNS] for entry in entries]
    return wandb.Table(columns=list(_COLUMNS), data=rows)
