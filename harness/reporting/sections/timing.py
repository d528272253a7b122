"""Where the time went, and why one run was slower than another."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from harness.reporting import drawing
from harness.reporting.arms import Arm
from harness.reporting.blocks import Cell, Plot, Section, Table
from harness.reporting.reading import Run
from harness.reporting.sections.comparing import differences
from harness.text import figure

# The share by which the speeds of two equal runs may differ on a shared machine.
_NOISE = 0.1
_ORDER = (
    *("", "sampling", "reset", "simulator", "decoding", "acting", "recording", "transfer"),
    *("waiting", "learning", "rewards", "advantages", "gradients", "checkpoints", "logs", "other"),
)


def per_env_step(runs: Sequence[Run]) -> dict[str, float]:
    """Return the runs' milliseconds per env step, by timer."""
    seconds = Counter[str]()
    for run in runs:
        seconds.update(run.timers)
    env_steps = sum(run.timed_env_steps for run in runs)
    return {part: 1000 * total / env_steps for part, total in seconds.items()} if env_steps else {}


def where_time_went(arms: Sequence[Arm]) -> Section:
    """Return the section on each arm's milliseconds per env step, by timer."""
    section = Section("Where the time went")
    times = {arm.label: by_part for arm in arms if (by_part := per_env_step(arm.runs))}
    if not times:
        return section
    parts = _in_tree_order([part for by_part in times.values() for part in by_part])
    rows: list[list[Cell]] = [
        [p or "total", *(by_part.get(p) for by_part in times.values())] for p in parts
    ]
    caption = "Milliseconds per env step. Runners' parts are means over the runners"
    section.tables.append(Table("time", ["part", *times], rows, caption))
    leaves = _leaves(parts)
    draw = functools.partial(_draw, leaves, times)
    height = 1 + len(leaves) * (0.14 + 0.06 * len(times))
    section.plots.append(
        Plot(
            "time",
            "Milliseconds per env step",
            draw,
            (9.6, height),
            least_height=0.9 + 0.14 * len(leaves),
        )
    )
    return section


def slowdown(before: Sequence[Run], after: Sequence[Run], names: Sequence[str]) -> Section:
    """Return the section that compares two sets of runs' speed, and names what grew most."""
    section = Section("Why did it get slower?")
    times = [per_env_step(before), per_env_step(after)]
    if not all(by_part.get("") for by_part in times):
        return section
    parts = _in_tree_order([*times[0], *times[1]])
    change = {part: times[1].get(part, 0.0) - times[0].get(part, 0.0) for part in parts}
    slow, fast = (1, 0) if change[""] >= 0 else (0, 1)
    # With sampling ahead of learning, waiting only reflects some other part.
    causes = [part for part in _leaves(parts) if part != "waiting"] or [""]
    worst = max(causes, key=lambda part: change[part] * (slow - fast))
    ratio = times[slow][""] / times[fast][""]
    section.notes.append(
        f"{names[slow]} takes {ratio:.2f} times as long per env step as {names[fast]}"
        + (", which may be noise." if ratio < 1 + _NOISE else ".")
        + f" The part that grew most is {worst or 'the whole'}, from "
        f"{figure(times[fast].get(worst, 0.0))} to {figure(times[slow].get(worst, 0.0))} ms."
    )
    rows: list[list[Cell]] = [[p or "total", *(t.get(p) for t in times), change[p]] for p in parts]
    section.tables.append(Table("slowdown", ["ms per env step", *names, "change"], rows))
    if versions := differences([_versions(runs[0]) for runs in (before, after)]):
        section.tables.append(Table("versions", ["version of", *names], versions))
    else:
        section.notes.append(
            "They ran with the same package versions, on the same kind of machine."
        )
    return section


def _versions(run: Run) -> dict[str, Any]:
    """Return the packages' versions, the commit and the machine of a run's last attempt."""
    attempt = [run.summary, *run.summary.get("attempts", [])][-1]
    facts = {key: attempt.get(key) for key in ("commit", "working_commit", "machine")}
    return {**(attempt.get("packages") or {}), **facts}


def _in_tree_order(parts: Sequence[str]) -> list[str]:
    def place(part: str) -> list[float]:
        return [
            _ORDER.index(name) if name in _ORDER else len(_ORDER) - 1.5 for name in part.split("/")
        ]

    return sorted(dict.fromkeys(parts), key=place)


def _leaves(parts: Sequence[str]) -> list[str]:
    return [part for part in parts if part and not any(p.startswith(f"{part}/") for p in parts)]


def _draw(parts: Sequence[str], times: Mapping[str, Mapping[str, float]], axes: Axes) -> None:
    handles = {}
    height = 0.8 / len(times)
    for index, (label, by_part) in enumerate(times.items()):
        rows = [row - 0.4 + (index + 0.5) * height for row in range(len(parts))]
        lengths = [by_part.get(part, 0.0) for part in parts]
        handles[label] = axes.barh(rows, lengths, height, color=drawing.colour(index))
    axes.set_yticks(range(len(parts)), [drawing.label(part) for part in parts])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    if len(times) > 1:
        drawing.legend(axes, handles)
