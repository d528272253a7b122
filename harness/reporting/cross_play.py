"""What cross-play says about methods: each setting's return by the kind of its partners."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.metrics import uncertainty
from harness.metrics.scores import FOCAL
from harness.metrics.uncertainty import MeanEstimate, Statistic
from harness.reporting import conditions
from harness.reporting.arms import Arm
from harness.reporting.conditions import Conditions
from harness.reporting.measurements import RETURN, Measurement, Pooled
from harness.reporting.reading import Run
from harness.store import exposure
from harness.store.evaluations import SideRecord, StoredEvaluation, evaluations_of
from harness.store.run_folder import RunFolder

# The kinds of partners, each with what it stands for.
KINDS = {
    "self-play": "a copy of itself",
    "cross-play": "the other seeds of its setting",
    "held-out": "all other runs that it did not train with",
    "training partners": "those that it trained with, which count in no other mean",
}
SELF_PLAY, CROSS_PLAY, HELD_OUT, TRAINING_PARTNERS = KINDS
# Begins the name of the mean with one setting, script or other run.
WITH = "with "
_GUEST_RUN = re.compile(r"population\.guests\.[^.]+\.run$")


@dataclass(frozen=True)
class Player:
    """One side of a matrix. A script, or a run that the report was not given, has no `arm`."""

    identity: str
    arm: Arm | None
    run: Run | None
    # Which weights played, as a phrase.
    weights: str
    side: SideRecord = field(compare=False)

    @property
    def is_outdated(self) -> bool:
        """Whether its run has other weights by now."""
        return Conditions(self.weights).is_outdated

    @property
    def group(self) -> str:
        """The name that it shares with the other seeds of its setting."""
        if self.arm is None:
            return self.side["label"]
        steps = max(self.side["env_steps"].values(), default=0)
        return f"{self.arm.label} at {steps:,}" if self.is_outdated else self.arm.label

    @property
    def has_unknown_partners(self) -> bool:
        """Whether some run that was its guest in training may be missing from its record."""
        spec = self.run.setting.values if self.run else {}
        places = {value for key, value in spec.items() if _GUEST_RUN.search(key)}
        partners = self.side["partners"]
        return bool(self.side["weights"]) and (partners is None or len(partners) < len(places))

    def trained_with(self, other: "Player") -> bool:
        """Return whether either was a guest of the other, or both are checkpoints of one run."""
        is_same_run = self.side["run_id"] and self.side["run_id"] == other.side["run_id"]
        return self != other and bool(is_same_run or self.hosted(other) or other.hosted(self))

    def hosted(self, other: "Player") -> bool:
        """Return whether the other was among its guests in training."""
        if other.side["weights"]:
            return other.side["run_id"] in (self.side["partners"] or ())
        if self.run is None:
            return False
        name = other.side["label"]
        return name in self.run.setting.met or any(
            (key.endswith(f"population.mix.{name}") and value)
            or ("population.guests." in key and value == name)
            for key, value in self.run.setting.spec.items()
        )


@dataclass(frozen=True)
class Matrix:
    """One stored cross-play, with its players in the order of their settings."""

    players: list[Player]
    # By the player who is scored, and its partner.
    cells: dict[tuple[Player, Player], Mapping[str, Any]]
    conditions: Conditions


def matrices(given: Sequence[RunFolder], arms: Sequence[Arm]) -> list[Matrix]:
    """Return the fullest matrix of each set of weights and way of playing, the newest first."""
    arm_of = {run: arm for arm in arms for run in arm.runs}
    runs = list(arm_of)
    stored = [each for folder in given for each in evaluations_of(folder.path)]
    stored += [each for run in runs for each in run.evaluations]
    fullest: dict[Any, StoredEvaluation] = {}
    played = [each for each in stored if each.data.get("cross_play")]
    played.sort(key=lambda each: (conditions.size_of(each.data["cross_play"]), each.data["made"]))
    for each in played:
        who = frozenset(conditions.identity_of(side, each) for side in each.sides)
        fullest[who, conditions.of_cross_play(each, runs).without("cut")] = each
    found = []
    for each in sorted(fullest.values(), key=lambda each: each.data["made"], reverse=True):
        named = {}
        for side in each.sides:
            run = conditions.run_of(side, each, runs) if side["weights"] else None
            if run and side["partners"] is None:
                partners = sorted(exposure.trained_with(run.last_phase))
                side = {**side, "run_id": run.statistics.get("id"), "partners": partners}
            weights = conditions.describe_weights(side, run)
            identity = conditions.identity_of(side, each)
            named[side["label"]] = Player(
                identity, arm_of[run] if run else None, run, weights, side
            )
        players = list(dict.fromkeys(named.values()))
        groups = [player.group for player in players]
        players.sort(
            key=lambda p: (arms.index(p.arm) if p.arm else len(arms), groups.index(p.group))
        )
        cells = {(named[c["run"]], named[c["partner"]]): c for c in each.data["cross_play"]}
        how = conditions.of_cross_play(each, runs)
        if unknown := ", ".join(p.side["label"] for p in players if p.has_unknown_partners):
            phrase = f"unknown training partners of {unknown}, which may count as held out"
            how = dataclasses.replace(how, partners=phrase)
        found.append(Matrix(players, cells, how))
    return found


def by_method(found: Sequence[Matrix], statistic: Statistic) -> list[Pooled]:
    """Return each setting's statistic over seeds, with the kind of partners as its `scenario`."""
    returns: dict[tuple[Arm, str, Conditions], dict[tuple[Run, Player], float]] = {}
    for player, partner, how, value in _newest_pairs(found):
        if player.arm and player.run:
            for kind in _kinds(player, partner):
                returns.setdefault((player.arm, kind, how), {})[player.run, partner] = value
    pooled = []
    for (arm, kind, how), own in returns.items():
        members = [Measurement(arm, run, kind, RETURN, how, v) for run, v in _means(own).items()]
        pooled.append(Pooled(arm, kind, RETURN, how, members, _estimate(own, statistic)))
    order = [*KINDS, *(WITH + player.group for each in found for player in each.players)]
    return sorted(pooled, key=lambda each: order.index(each.scenario))


def describe_kinds(pooled: Sequence[Pooled]) -> str:
    """Return a sentence on who the partners are in each kind of mean."""
    kinds = [kind for kind in KINDS if any(each.scenario == kind for each in pooled)]
    listed = ". ".join(f"{kind.capitalize()}: {KINDS[kind]}" for kind in kinds)
    return f"A run's return per capita is a mean over these partners. {listed}"


def _newest_pairs(found: Sequence[Matrix]) -> list[tuple[Player, Player, Conditions, float]]:
    """Return each pair that has played once: with the weights trained furthest, and most fully."""
    pairs = []
    for matrix in reversed(found):
        for (player, partner), cell in matrix.cells.items():
            steps = [sum(each.side["env_steps"].values()) for each in (player, partner)]
            if cell[FOCAL] is not None:
                how = dataclasses.replace(matrix.conditions, weights=player.weights)
                pairs.append(((steps, conditions.size_of([cell])), player, partner, how, cell))
    newest = {}
    for _, player, partner, how, cell in sorted(pairs, key=lambda pair: pair[0]):
        who = [
            (p.run or p.side["run_id"] or p.identity, p.side["weights"]) for p in (player, partner)
        ]
        newest[*who, how.actions, how.game] = player, partner, how, cell[FOCAL]
    return list(newest.values())


def _kinds(player: Player, partner: Player) -> Iterator[str]:
    if player == partner:
        yield SELF_PLAY
    elif player.trained_with(partner):
        yield TRAINING_PARTNERS
    else:
        yield WITH + partner.group
        if partner.side["weights"]:
            yield HELD_OUT
        if (partner.arm, partner.weights) == (player.arm, player.weights):
            yield CROSS_PLAY


def _means(
    returns: Mapping[tuple[Run, Player], float], without: Run | None = None
) -> dict[Run, float]:
    """Return each run's mean over its partners, as if the run `without` had never played."""
    by_run: dict[Run, list[float]] = {}
    for (run, partner), value in returns.items():
        if without is None or without not in (run, partner.run):
            by_run.setdefault(run, []).append(value)
    return {run: statistics.fmean(values) for run, values in by_run.items()}


def _estimate(returns: Mapping[tuple[Run, Player], float], statistic: Statistic) -> MeanEstimate:
    """Return the statistic of the seeds' means, with the interval of their jackknife pseudo-values.

    Seeds that are each other's partners are not independent, and their plain interval would be
    about half as wide as it should. Where none is a partner, the two intervals are the same.
    """
    means = _means(returns)
    found = uncertainty.estimate(list(means.values()), statistic)
    others = [_means(returns, without=run) for run in means]
    if found["low"] is None or not all(others):
        return {**found, "low": None, "high": None}
    pseudo_values = [-(len(means) - 1) * statistics.fmean(each.values()) for each in others]
    spread = uncertainty.estimate(pseudo_values, statistic)
    shift = found["value"] - spread["value"]
    return {**found, "low": spread["low"] + shift, "high": spread["high"] + shift}
