"""Turns an event's results into entries, and stores them as they come."""

from typing import Any

from harness.evaluation.jobs import Event
from harness.evaluation.request import Order
from harness.evaluation.scheduler import Result
from harness.metrics import scores
from harness.metrics.scores import FOCAL, Entry
from harness.spec.yaml_text import dotted
from harness.store import uploads
from harness.store.baselines import Baselines
from harness.store.evaluations import EvaluationFiles


class Record:
    def __init__(self, order: Order, event: Event, baselines: Baselines) -> None:
        self.event = event
        self.entries: list[Entry] = []
        self.files = EvaluationFiles(event.homes)
        self._order = order
        self._baselines = baselines
        self._fixtures_left = len(event.fixtures)
        for name, reason in event.skipped.items():
            self._add_entry(scores.skipped(name, reason))

    @property
    def score(self) -> float | str | None:
        """The substrate's, or why there is none."""
        names = self.event.scenarios
        return scores.substrate_score(self.entries, names) if names else None

    def add(self, result: Result) -> None:
        name, labels = result.fixture.name, [subject.label for subject in self.event.subjects]
        entry, sides = (
            scores.summarise(name, result.records),
            [labels[i] for i in result.fixture.sides],
        )
        if self._order.cross_play:
            self._add_cells(entry, result, sides)
        else:
            if result.video:
                entry["video"] = f"{name}.mp4"
                self.files.write(entry["video"], result.video)
            self._add_entry(entry)
        self._fixtures_left -= 1
        self._save()
        where = {"runs": sides} if self._order.cross_play else {"scenario": name}
        self.files.add_episodes({**where, **record} for record in result.records)
        self.upload()

    def upload(self) -> None:
        for storage in self.files.storages:
            uploads.upload(storage.root)

    def _add_entry(self, entry: Entry) -> None:
        entry = scores.with_baseline(entry, self._baselines.get(entry["scenario"]))
        self.entries.append({**entry, "run": self.event.subjects[0].label})
        self.entries.sort(key=lambda each: (len(each["scenario"]), each["scenario"]))

    def _add_cells(self, entry: Entry, result: Result, sides: list[str]) -> None:
        """The same episodes give both runs' scores."""
        for is_second, run in enumerate(sides):
            rows = scores.per_capita(result.records, guests=bool(is_second))
            mean, error = scores.mean_and_error([row["return_per_capita"] for row in rows])
            cell = {"scenario": "cross-play", "run": run, "partner": sides[is_second - 1]}
            numbers = {"episodes": len(rows), FOCAL: mean, "standard_error": error}
            cut_short = 0 if is_second else entry["cut_short"]
            self.entries.append(
                {**cell, **numbers, "social": entry["social"], "cut_short": cut_short}
            )

    def _save(self) -> None:
        order, event, score = self._order, self.event, self.score
        data: dict[str, Any] = {
            "is_complete": not self._fixtures_left,
            **{key: getattr(order, key) for key in ("weights", "greedy", "seed")},
            "settings": [f"{dotted(each.path)}={each.value}" for each in order.settings],
        }
        if order.cross_play:
            data |= {"runs": [each.label for each in event.subjects], "cross_play": self.entries}
        else:
            data |= {
                "env_steps": event.subjects[0].env_steps,
                "substrate_scenarios": list(event.scenarios),
                "substrate_score": score if isinstance(score, float) else None,
                "scenarios": self.entries,
            }
        self.files.write_results(data)
