"""Follows which of each policy's weights are its best."""

import contextlib

from harness.errors import InputError
from harness.metrics import window
from harness.metrics.run_state import score_metric
from harness.spec.model import Spec
from harness.store.checkpoints import TrainingState
from harness.store.formats import ArrayFile
from harness.store.run_folder import RunFolder


def weights_file(spec: Spec, snapshot: TrainingState, policy: str) -> ArrayFile:
    """Return a policy's weights, with notes on how they had done by then."""
    metric = score_metric(spec, policy)
    final = snapshot.progress["window"]
    score = window.score(final, metric, policy)
    notes = {
        "env_steps": snapshot.env_steps,
        metric: None if snapshot.scores[policy] is None else score.mean,
        "standard_error": score.standard_error,
        "episodes": score.episodes,
        "window_since": final["since"],
    }
    return ArrayFile(snapshot.policies[policy].weights, notes)


class BestWeights:
    """Each policy's best weights since its lesson began, or its game last changed."""

    def __init__(self, spec: Spec, folder: RunFolder, start: TrainingState | None) -> None:
        """Take up the stored best weights. Where those are of no use, take a checkpoint's."""
        self._spec = spec
        # By policy: those that have not been written yet.
        self.unsaved: dict[str, ArrayFile] = {}
        # The policies whose stored best weights were scored at something else.
        self.outdated: list[str] = []
        self._scores: dict[str, float | None] = {}
        self._since = start.progress["window"]["since"] if start else None
        if start is None:
            return
        for name in start.policies:
            with contextlib.suppress(InputError):
                self._take_up(name, folder.policy(name).read_weights("best"))
            if name not in self._scores:
                kept = folder.checkpoints.best(name, start.progress["window"]["since"])
                snapshot = kept.snapshot if kept and name not in self.outdated else start
                self.unsaved[name] = weights_file(spec, snapshot, name)
                self._scores[name] = snapshot.scores[name]

    def note(self, snapshot: TrainingState) -> None:
        """Take note of an update. Until a policy has a score, its best weights are its latest."""
        if (since := snapshot.progress["window"]["since"]) != self._since:
            self._since, self._scores = since, {}
        for name, score in snapshot.scores.items():
            best = self._scores.get(name)
            if best is None or (score is not None and score >= best):
                self.unsaved[name] = weights_file(self._spec, snapshot, name)
                self._scores[name] = score

    def _take_up(self, name: str, stored: ArrayFile) -> None:
        notes, metric = stored.notes, score_metric(self._spec, name)
        if metric in notes and notes.get("window_since") == self._since:
            self._scores[name] = window.assured(notes[metric], notes["standard_error"])
        else:
            self.outdated.append(name)
