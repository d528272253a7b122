"""Social outcomes of one episode, after Perolat et al. (2017). All its players count."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class PlayerOutcome:
    """One player's rewards and time out of play in one episode."""

    reward: float = 0.0
    # How many of its rewards were positive, and the sum of the env steps at which they came.
    gains: int = 0
    gain_times: int = 0
    # None in a game that does not report it.
    steps_out_of_play: float | None = None


def social_measures(players: Sequence[PlayerOutcome], length: int) -> dict[str, float]:
    """Return the measures that are defined for the episode.

    With N players, returns R and T env steps:

    efficiency      Σ R / T
    equality        1 − Σ Σ |Ri − Rj| / (2 N Σ |R|), for N > 1
    sustainability  the mean, over players who had any, of the mean time of positive rewards / T
    peace           1 − Σ steps out of play / (N T)
    """
    returns = [player.reward for player in players]
    length = max(1, length)
    measures = {"efficiency": math.fsum(returns) / length}
    if len(players) > 1:
        measures["equality"] = equality(returns)
    if times := [player.gain_times / player.gains for player in players if player.gains]:
        measures["sustainability"] = statistics.fmean(times) / length
    if absences := [p.steps_out_of_play for p in players if p.steps_out_of_play is not None]:
        measures["peace"] = 1 - math.fsum(absences) / (len(players) * length)
    return measures


def equality(returns: Sequence[float]) -> float:
    """Return one minus Gini's coefficient. Dividing by Σ |R| keeps it in [1/N, 1] for any signs."""
    count = len(returns)
    scale = math.fsum(map(abs, returns))
    gaps = math.fsum((2 * rank - count + 1) * each for rank, each in enumerate(sorted(returns)))
    return 1 - gaps / (count * scale) if scale else 1.0
