"""What makes two numbers the same measurement, so that they may be pooled or compared."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.metrics.scores import ScenarioScores
from harness.reporting.reading import Run
from harness.reporting.setting import unlike_keys
from harness.spec.blocks.reporting import OWN
from harness.store.evaluations import SideRecord, StoredEvaluation, describe_cut, describe_played
from harness.text import short_names

_EARLIER = "earlier"
# By a pattern for the keys of a spec that ask for it.
_AIDS = {
    "event bonuses": re.compile(r"(^|\.)shaping\.bonuses\."),
    "a shaping function": re.compile(r"(^|\.)shaping\.function$"),
    "idle partners": re.compile(r"(^|\.)population\.mix\.idle$"),
}


@dataclass(frozen=True, order=True)
class Conditions:
    """How a number was measured. Each part is a phrase, or is empty where it does not apply."""

    # Whose weights, and from when.
    weights: str = ""
    # `sampled` or `greedy`.
    actions: str = ""
    # The lesson, or the fork, build or changed code that a scenario was played with.
    game: str = ""
    cut: str = ""
    exploiter: str = ""
    # In a scenario: what helped it that DeepMind's baselines did not have.
    aids: str = ""
    # The baselines that a score is normalised with, and the scenarios that it covers.
    table: str = ""
    # In cross-play: the runs whose training partners are not known.
    partners: str = ""

    @property
    def phrases(self) -> list[str]:
        """The parts that apply."""
        return [phrase for phrase in dataclasses.astuple(self) if phrase]

    @property
    def is_outdated(self) -> bool:
        """Whether the run has other weights by now."""
        return self.weights.startswith(_EARLIER)

    @property
    def is_of_best(self) -> bool:
        """Whether the weights were picked for their return in training."""
        return self.weights.removeprefix(_EARLIER).lstrip().startswith("best")

    def without(self, *parts: str) -> "Conditions":
        """Return these conditions with some parts left out."""
        return dataclasses.replace(self, **dict.fromkeys(parts, ""))

    def __str__(self) -> str:
        return ", ".join(self.phrases)


def of_training(run: Run) -> Conditions:
    """Return the conditions of a run's final means."""
    env_steps = [0, *run.phase_starts][-1] + run.statistics.get("env_steps", 0)
    return Conditions(f"at {env_steps:,} env steps" if run.standing else "", game=run.lesson)


def of_evaluation(run: Run, stored: StoredEvaluation, entry: ScenarioScores) -> Conditions:
    """Return the conditions of one entry of an evaluation of the run."""
    side = stored.sides[0]
    how = Conditions(
        describe_weights(side, run),
        "greedy" if stored.data["greedy"] else "sampled",
        cut=describe_cut(stored.data["max_length"]) if entry["cut_short"] else "",
        exploiter="exploiter" if entry.get("is_exploiter") else "",
    )
    if not entry["scenario"].startswith(OWN) and "partner" not in entry:
        return dataclasses.replace(how, game=", ".join(describe_played(side)), aids=_aids(run))
    # A changed game, build or code is already in the name of such an entry.
    is_as_now = stored.is_of_checkpoint or not how.is_outdated
    lesson = side["lesson"] or (run.statistics.get("lesson") if is_as_now else None)
    phrases = [run.describe_lesson(lesson)]
    for partner in (each for each in stored.sides[1:] if each["game_differences"]):
        keys = ", ".join(partner["game_differences"])
        phrases.append(f"the partner trained in a game that differs in {keys}")
    return dataclasses.replace(how, game=", ".join(filter(None, phrases)))


def of_cross_play(stored: StoredEvaluation, runs: Sequence[Run]) -> Conditions:
    """Return the conditions of a whole matrix. `runs` are those that are at hand."""
    sides = [(side, run_of(side, stored, runs)) for side in stored.sides if side["weights"]]
    weights = {side["label"]: describe_weights(side, run) for side, run in sides}
    phrases = set(weights.values())
    games = [run.setting.game_values for _, run in sides if run]
    keys = sorted(unlike_keys(games))
    unlike = [f"runs that were trained with different {', '.join(keys)}"] if keys else []
    is_cut = any(cell["cut_short"] for cell in stored.data["cross_play"])
    return Conditions(
        phrases.pop() if len(phrases) == 1 else ", ".join(map("'s ".join, weights.items())),
        "greedy" if stored.data["greedy"] else "sampled",
        ", ".join([*stored.data["game_changes"], *unlike]),
        describe_cut(stored.data["max_length"]) if is_cut else "",
    )


def run_of(side: SideRecord, stored: StoredEvaluation, runs: Sequence[Run]) -> Run | None:
    """Return the run that played a side of a cross-play, if it is among these."""
    named = [run for run in runs if run.folder.path.as_posix().endswith(f"/{side['label']}")]
    if side["run_id"]:
        # A copy has the id of its original, and may have trained on.
        same = [r for r in runs if side["run_id"] in (r.summary.get("id"), r.statistics.get("id"))]
        return next(iter([run for run in same if run in named] or same), None)
    holders = (run for run in named if stored.owner == run.folder.path.parent)
    copies = (r for r in named if stored.folder.name in [e.folder.name for e in r.evaluations])
    return next(itertools.chain(holders, copies), None)


def of_periodic(run: Run, scenario: str) -> Conditions:
    """Return the conditions of a run's evaluations of one scenario during training."""
    entries = [e for line in run.lines if (e := line.get("evaluation", {}).get(scenario))]
    rules = [phase.get("evaluation") for phase in run.spec.get("phases", [run.spec])]
    rules = [rule for rule in rules if isinstance(rule, dict)] or [{}]
    actions = dict.fromkeys("greedy" if rule.get("greedy") else "sampled" for rule in rules)
    changes = [str(c) for c in run.setting.watching_changes if c.name.endswith(".greedy")]
    is_cut = any(entry["cut_short"] for entry in entries)
    met = [] if scenario == OWN else run.setting.met
    return Conditions(
        actions=", ".join([" and then ".join(actions), *changes]),
        cut=describe_cut(rules[-1].get("max_length")) if is_cut else "",
        exploiter="exploiter" if scenario in met else "trained beside bots" if met else "",
    )


def partner_names(stored: Sequence[StoredEvaluation]) -> dict[Path, str]:
    """Return the partner's name for each line-up's folder. No two partners have the same."""
    played = {each.folder: each for each in stored if each.data.get("line_ups")}
    identities = {folder: identity_of(each.sides[1], each) for folder, each in played.items()}
    sides = {identities[folder]: each.sides[1] for folder, each in played.items()}
    names = {}
    for label in {side["label"] for side in sides.values()}:
        namesakes = {who: side for who, side in sides.items() if side["label"] == label}
        places = [Path(side["place"] or label) for side in namesakes.values()]
        found = short_names(places) if len(set(places)) > 1 else [label] * len(places)
        found = [
            name + (f" at {max(steps.values()):,}" if steps and found.count(name) > 1 else "")
            for name, steps in zip(found, (s["env_steps"] for s in namesakes.values()), strict=True)
        ]
        for index, (who, name) in enumerate(zip(namesakes, found, strict=True)):
            earlier = found[:index].count(name)
            names[who] = f"{name} ({earlier + 1})" if earlier else name
    return {folder: names[who] for folder, who in identities.items()}


def identity_of(side: SideRecord, stored: StoredEvaluation) -> str:
    """Return what tells a player from all others. Weights that are not known equal no others."""
    if side["weights"] is None:
        return f"{side['label']} {side['code'] or ''}"
    return side["checksum"] or f"{side['label']} {stored.folder.name}"


def describe_weights(side: SideRecord, run: Run | None) -> str:
    """Return which weights a side played, as seen from the run as it is now, if that is at hand.

    The last checkpoint holds the latest weights, and `latest` ones grow old when a run trains on.
    """
    if side["weights"] is None:
        return ""
    which = "best" if side["weights"] == "best" else "latest"
    kind = "best weights" if which == "best" else "weights"
    if not side["env_steps"]:
        is_checkpoint = side["weights"].isdecimal()
        return f"checkpoint {side['weights']}" if is_checkpoint else f"the then {which} weights"
    steps = max(side["env_steps"].values())
    at = f" ({steps:,} env steps)"
    if run is None:
        return kind + at
    if now := run.saved_weights.get(which):
        is_same = side["checksum"] in (None, now["checksum"])
        is_current = is_same and side["env_steps"] == now["env_steps"]
    else:
        is_current = steps == run.statistics.get("env_steps")
    if not is_current:
        return f"{_EARLIER} {kind}{at}"
    return f"{which} weights{at if run.standing else ''}"


def _aids(run: Run) -> str:
    """Return what sets a run apart from DeepMind's baselines, other than bots that it has met."""
    keys = [key for key, value in run.setting.spec.items() if value]
    keys += [change.name for change in run.setting.changes]
    used = [name for name, pattern in _AIDS.items() if any(map(pattern.search, keys))]
    phrases = [f"trained with {' and '.join(used)}"] if used else []
    folder = run.last_phase
    with contextlib.suppress(InputError):
        descriptions = [folder.policy(name).read_description() for name in folder.policy_names()]
        if any(each.get("traits", {}).get("has_messages") for each in descriptions):
            phrases.append("messages between players, against DeepMind's protocol")
    return ", ".join(phrases)


def size_of(entries: Sequence[ScenarioScores]) -> tuple[int, int]:
    """Return the number of episodes that ran to their end, and the number of all."""
    episodes = sum(each["episodes"] for each in entries)
    return episodes - sum(each["cut_short"] for each in entries), episodes


def shared_phrases(conditions: Sequence[Conditions]) -> list[str]:
    """Return the phrases that all of these conditions have."""
    first, *others = conditions or [Conditions()]
    return [phrase for phrase in first.phrases if all(phrase in each.phrases for each in others)]


def distinguished(label: str, conditions: Conditions, shared: Sequence[str]) -> str:
    """Return a label with those of its conditions that the others beside it do not share."""
    return ", ".join([label, *(phrase for phrase in conditions.phrases if phrase not in shared)])
