"""Deals matches out to workers, and gathers each fixture's episodes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.data.job import StopRequestedError
from harness.errors import RunError
from harness.evaluation.tasks import Entrant, Fixture, Match, Standing, matches_of
from harness.evaluation.worker_pool import Referees
from harness.metrics.episodes import EpisodeRecord

# For a new process to import torch, RLlib and TensorFlow, and to load the bots.
_START_SECONDS = 600.0


@dataclass(frozen=True)
class Result:
    fixture: Fixture
    records: list[EpisodeRecord]
    video: bytes | None


@dataclass(frozen=True)
class Audience:
    stop_requested: Callable[[], bool]
    note: Callable[[str], None]
    # Episodes so far.
    progress: Callable[[int], None] = lambda episodes: None


def play(
    fixtures: Sequence[Fixture], entrants: Sequence[Entrant], referees: Referees, audience: Audience
) -> Iterator[Result]:
    """Gives each fixture as it is completed. A match that crashes is played again."""
    plan = entrants[0].plan
    faults = plan.spec.faults
    call_seconds = max(faults.hang_timeout, 3 * getattr(plan.spec.env, "timeout", 0)) + 1
    shared = [referees.share(entrant) for entrant in entrants]
    matches = {fixture.name: matches_of(fixture, plan, referees.count) for fixture in fixtures}
    queue = deque(match for own in matches.values() for match in own)
    ended: dict[str, dict[int, Standing]] = {name: {} for name in matches}
    playing: dict[int, Match] = {}
    partial: dict[int, int] = {}
    episodes, restarts, heard = 0, 0, set[str]()
    while queue or playing:
        for referee in [n for n in range(referees.count) if n not in playing][: len(queue)]:
            match = playing[referee] = queue.popleft()
            sides = [shared[index] for index in match.fixture.sides]
            referees.call(referee, _START_SECONDS, "begin", match, *sides)
        answers = referees.answers()
        if audience.stop_requested():
            raise StopRequestedError
        for referee, standing in answers:
            for note in [note for note in standing.notes if note not in heard]:
                heard.add(note)
                audience.note(note)
            if standing.failure:
                raise RunError(standing.failure)
            partial[referee] = 0
            if standing.fault:
                restarts += 1
                cause, _, log = standing.fault.partition("\n")
                cause = cause.removesuffix(".")
                if restarts > faults.max_restarts:
                    last = "No restart is left (faults.max_restarts)."
                    raise RunError(f"{cause}. {last}\n{log}".rstrip())
                audience.note(f"{cause}. What it was playing is played again.")
                queue.appendleft(playing.pop(referee))
            elif standing.records is None:
                partial[referee] = min(standing.episodes, playing[referee].episodes)
                referees.call(referee, call_seconds, "play_on")
            else:
                match = playing.pop(referee)
                episodes += match.episodes
                (own := ended[match.fixture.name])[match.number] = standing
                if len(own) == len(matches[match.fixture.name]):
                    records = [r for number in sorted(own) for r in own[number].records or ()]
                    yield Result(match.fixture, records, own[0].video)
                    own.clear()
        audience.progress(episodes + sum(partial.values()))
