"""Which evaluations give a suite its score on each substrate, and why another has none."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from envs.meltingpot.bots.catalogue import NO_OP_BOT
from envs.meltingpot.names import SUBSTRATES
from envs.meltingpot.scenarios import all_scenarios
from harness.reporting import conditions
from harness.reporting.arms import Arm
from harness.reporting.conditions import Conditions
from harness.reporting.measurements import SUBSTRATE, Measurement, measure
from harness.reporting.reading import Run
from harness.reporting.setting import unlike_keys
from harness.store.evaluations import StoredEvaluation
from harness.store.run_folder import RunFolder
from harness.text import short_names


@dataclass(frozen=True)
class Scored:
    """The like runs of one suite on one substrate."""

    # Each seed's score on the substrate, from the first seed on.
    seeds: Sequence[Measurement]
    notes: Sequence[str]

    @property
    def scenarios(self) -> list[str]:
        """The scenarios that make the score."""
        return [entry["scenario"] for entry in self.seeds[0].entries]


class Unscored(TypedDict):
    """A substrate on which a suite has no score."""

    suite: str
    substrate: str
    cause: str
    remedy: str


def names_of(given: Sequence[RunFolder], labels: Sequence[str]) -> dict[Path, str]:
    """Return the name of each folder's column."""
    paths = [folder.path for folder in given]
    return dict(
        zip(paths, labels if len(labels) == len(paths) else short_names(paths), strict=True)
    )


def suite_of(run: Run, names: Mapping[Path, str]) -> str:
    """Return the name of the column that a run belongs in."""
    return names.get(run.folder.path.parent) or names[run.folder.path]


def has_only_idle_bots(scenario: str) -> bool:
    """Return whether no bot of a scenario does anything."""
    known = scenario.rpartition("_")[0] in SUBSTRATES and all_scenarios().get(scenario)
    return bool(known and known.bots == [NO_OP_BOT])


def with_one_table(arms: Sequence[Arm]) -> tuple[str | None, list[Arm], list[str]]:
    """Return the name of DeepMind's table that has scored most, or of several the one used last.

    Also return the arms without the evaluations with other tables, and those tables' names. A table
    is told by its content.
    """
    tables: dict[str | None, list[StoredEvaluation]] = {}
    stored = (each for arm in arms for run in arm.runs for each in run.evaluations)
    for each in sorted(stored, key=lambda each: each.data["made"]):
        if table := each.data.get("baseline_table"):
            tables.setdefault(table.get("digest") or table["name"], []).append(each)

    def rank(own: Sequence[StoredEvaluation]) -> tuple[int, str]:
        played = {
            (each.owner, e["scenario"]) for each in own for e in each.entries if e["episodes"]
        }
        return len(played), own[-1].data["made"]

    ranked = sorted(tables.values(), key=rank, reverse=True)
    names = [own[-1].data["baseline_table"]["name"] or "without a name" for own in ranked]
    left_out = {each.folder for own in ranked[1:] for each in own}

    def kept(run: Run) -> Run:
        own = [each for each in run.evaluations if each.folder not in left_out]
        return dataclasses.replace(run, evaluations=own)

    arms = [dataclasses.replace(arm, runs=list(map(kept, arm.runs))) for arm in arms]
    return next(iter(names), None), arms, names[1:]


def columns_of(
    given: Sequence[RunFolder], arms: Sequence[Arm], labels: Sequence[str]
) -> tuple[dict[str, dict[str, Scored]], list[Unscored]]:
    """Return the scores by column and substrate, and the substrates that have none.

    Folders with equal labels share a column, and each way of playing has its own.
    """
    names = names_of(given, labels)
    runs: dict[tuple[str, str], list[Run]] = {
        (names[folder.path], row["settings"]["env.substrate"]): []
        for folder in filter(RunFolder.is_suite, given)
        for row in folder.summary().get("runs", [])
    }
    for run in (run for arm in arms for run in arm.runs if run.substrate):
        runs.setdefault((suite_of(run, names), run.substrate), []).append(run)
    found: dict[tuple[str, Conditions], dict[str, list[Measurement]]] = {}
    for each in (m for m in measure(arms, ()).rows if m.scenario == SUBSTRATE and m.is_newest):
        how = each.conditions
        way = Conditions(f"{'best' if how.is_of_best else 'latest'} weights", how.actions)
        column = found.setdefault((suite_of(each.run, names), way), {})
        column.setdefault(each.run.substrate, []).append(each)
    shared, order = conditions.shared_phrases([way for _, way in found]), list(names.values())
    columns = {
        conditions.distinguished(suite, way, shared): {
            substrate: _pooled(own, len(runs[suite, substrate]), shared)
            for substrate, own in sorted(found[suite, way].items())
        }
        for suite, way in sorted(found, key=lambda key: (order.index(key[0]), key[1]))
    }
    scored = {(suite, substrate) for (suite, _), own in found.items() for substrate in own}
    return columns, [_unscored(*key, runs[key]) for key in sorted(runs.keys() - scored)]


def unlike_recipes(columns: Mapping[str, Mapping[str, Scored]]) -> Iterator[str]:
    """Yield a sentence for each column whose substrates were not all trained with one recipe."""
    for name, column in columns.items():
        if keys := unlike_keys([own.seeds[0].run.setting.recipe for own in column.values()]):
            yield f"The substrates of {name} were trained with different {', '.join(keys)}"


def _pooled(measured: Sequence[Measurement], runs: int, shared: Sequence[str]) -> Scored:
    """Return the scores of the largest set of like seeds. Finished ones come before all others."""
    sets: dict[tuple[Arm, Conditions], list[Measurement]] = {}
    for each in sorted(measured, key=lambda each: each.run.summary.get("seed", 0)):
        sets.setdefault((each.arm, each.conditions), []).append(each)
    seeds = max(
        sets.values(),
        key=lambda own: (not own[0].run.standing, not own[0].conditions.is_outdated, len(own)),
    )
    first, how = seeds[0], seeds[0].conditions
    notes = [first.run.standing, how.weights if how.is_outdated else ""]
    notes += [each for each in shared if not (how.is_outdated and each.endswith("weights"))]
    notes += [*first.arm.notes, *how.without("weights", "actions", "table").phrases]
    notes += [f"{len(seeds)} of its {runs} seeds"] if len(seeds) < runs else []
    return Scored(seeds, list(filter(None, notes)))


def _unscored(suite: str, substrate: str, runs: Sequence[Run]) -> Unscored:
    """Return why none of a substrate's runs has a score."""
    stored = [e for run in runs for e in run.evaluations if e.data.get("substrate_scenarios")]
    stored.sort(key=lambda each: each.data["made"])
    cause, remedy = "not evaluated", "Give the suite's folder to `evaluate`."
    if stored and not any(each.data["baseline_table"] for each in stored):
        cause = "no baselines"
        remedy = "Evaluate with a table that has DeepMind's results for them."
    elif stored:
        # An evaluation may have been made in parts. Each scenario's last play counts.
        entries = sorted(
            (e for each in stored for e in each.entries), key=lambda e: "skipped" not in e
        )
        last = {entry["scenario"]: entry for entry in entries}
        asked = [each for each in stored if each.data["baseline_table"]][-1]
        entries = [last[name] for name in asked.data["substrate_scenarios"] if name in last]
        cause = "not evaluated in full"
        if reasons := [entry["skipped"] for entry in entries if "skipped" in entry]:
            cause = "bots are missing" if "--bots" in reasons[0] else "scenarios cannot be played"
            remedy = reasons[0]
        elif any(entry["cut_short"] for entry in entries):
            cause, remedy = "episodes were cut off", "Raise --max-length."
    elif not any(run.saved_weights for run in runs):
        has_failed = any(run.summary.get("status") == "failed" for run in runs)
        cause, remedy = "training failed" if has_failed else "not trained", "Resume the suite."
    return {"suite": suite, "substrate": substrate, "cause": cause, "remedy": remedy}
