"""What makes two runs the same setting, so that they differ only as seeds do."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.metrics.scores import changes_game
from harness.store import formats
from harness.store.evaluations import describe_game
from harness.store.run_folder import TRIALS, RunFolder
from harness.usercode.history import attempts_of

# Keys that say nothing about what a run does. They are never shown as a difference.
_LABELS = {"seed", "name", "description", "python_path", "wandb", "report", "format_version"}
# Keys that change how a run is carried out or watched, but not what it learns.
_INCIDENTAL = re.compile(
    r"(seeds|checkpoints|faults|evaluation|resources\.(concurrent_runs|wait|runner_threads))(\.|$)"
)
_PHASE = re.compile(r"^phases\.\d+\.")
# A budget only says how far to go, so it does not matter in how many steps it was raised.
_STOP = "stop."
# A run may go on with whatever machine there is. It stays the setting that it was begun as.
_RESOURCES = "resources."
# Keys that a suite sets for each of its substrates. Schedules last as long as a run's budget.
_PER_GAME = re.compile(r"^(env\.substrate|stop\.env_steps|init_from\.run|resources\..+)$|\.over$")


@dataclass(frozen=True)
class Change:
    """What something was until a run was resumed with another value."""

    # A key of the spec, a file of code, or `game`.
    name: str
    # The value that tells it from others, and the same for people.
    was: str
    shown: str
    until: str

    def __str__(self) -> str:
        return f"{self.name} was {self.shown} until {self.until}"


@dataclass(frozen=True)
class Setting:
    """All that bears on what a run learns, apart from its seed."""

    # The spec as it was last trained, by dotted key, and those of its values that bear on that.
    values: Mapping[str, Any]
    spec: Mapping[str, Any]
    # The checksums of the weights that came from other runs, by the key that names such a run.
    # They count, and not its path, which may hold other weights by now.
    borrowed: Mapping[str, str]
    changes: Sequence[Change]
    # Those of the `evaluation` block, which bear only on the evaluations during training.
    watching_changes: Sequence[Change]
    # The SHA-256 of each file of the user's code.
    code: Mapping[str, str]
    # The fork or the build, with its `name` and `digest`.
    game: Mapping[str, str] | None
    # The scenarios and bots that its weights have trained beside.
    met: Sequence[str]
    # Its trial, if population-based training has passed weights and settings between trials.
    lineage: str | None

    @property
    def game_values(self) -> dict[str, Any]:
        """The values of `env` that make the game what it is. Of phases, the last counts."""
        plain = {_PHASE.sub("", key): value for key, value in self.spec.items()}
        return {key: value for key, value in plain.items() if key.startswith("env.")}

    @property
    def recipe(self) -> dict[str, Any]:
        """The values of `spec` that one recipe has on every substrate."""
        return {k: v for k, v in self.spec.items() if not _PER_GAME.search(_PHASE.sub("", k))}

    @cached_property
    def key(self) -> str:
        """A short text that is equal for two runs just if they are of one setting."""
        changes = [(change.name, change.was, change.until) for change in self.changes]
        game = self.game and self.game["digest"]
        return digest(
            [self.spec, self.borrowed, changes, self.code, game, self.met, self.lineage], 16
        )


def setting_of(run: RunFolder) -> Setting:
    """Return a run's setting, from its spec and the records of its attempts."""
    phases = run.phases() or [run]
    spec = _flat_spec(run.spec_data())
    changes: list[Change] = []
    borrowed: dict[str, str] = {}
    first_resources: dict[str, Any] = {}
    attempts: list[tuple[str, Mapping[str, Any]]] = []
    for index, phase in enumerate(phases):
        prefix = "" if phase is run else f"phases.{index}."
        own = {key: spec.pop(key) for key in list(spec) if key.startswith(prefix)}
        name = "" if phase is run else f" of phase {index + 1}"
        trained = _trained_attempts(phase, own, prefix)
        places = [_place(attempt.get("env_steps")) + name for attempt, _ in trained]
        attempts += zip(places, (attempt for attempt, _ in trained), strict=True)
        specs = [each for _, each in trained]
        changes += _spec_changes(list(zip(places, specs, strict=True)))
        spec |= specs[-1] if specs else own
        first_resources |= {k: v for k, v in (specs or [own])[0].items() if _is_resource(k)}
        borrowed |= _guests(phase, own, prefix)
        parents = [checksum for attempt, _ in trained if (checksum := attempt.get("parent"))]
        if parents and f"{prefix}init_from.run" in own:
            borrowed[f"{prefix}init_from.run"] = parents[0]
    code, code_changes = _code(attempts)
    game, game_changes = _game(attempts)
    sweep = RunFolder(run.path.parent)
    of_sweep = _flat_spec(sweep.spec_data()) if sweep.storage.exists(TRIALS) else {}
    is_pbt = any(value == "pbt" for key, value in of_sweep.items() if "sweep.scheduler" in key)
    trial = run.path.name.partition("-seed-")[0]
    lineage = f"{trial} of {sweep.summary().get('id')}" if is_pbt else None
    bearing = [change for change in changes if _bears(change.name, bool(game)) and not lineage]
    _relate_parents(run, of_sweep, spec, borrowed)
    prefix, is_seed, seed = run.path.name.rpartition("seed-")
    first_seed = f"{prefix}seed-{sweep.summary().get('seed') if of_sweep else seed}"
    if is_seed and first_seed != run.path.name and sweep.storage.exists(first_seed):
        # A later command sizes its seeds for the room that it has, which is like a resume.
        first = setting_of(RunFolder(sweep.path / first_seed)).spec
        first_resources = {k: v for k, v in first.items() if _is_resource(k)} or first_resources
    as_begun = {key: value for key, value in spec.items() if not _is_resource(key)}
    return Setting(
        spec,
        {
            key: value
            for key, value in (as_begun | first_resources).items()
            if _bears(key, bool(game)) and key not in borrowed
        },
        borrowed,
        [*bearing, *code_changes, *game_changes],
        [change for change in changes if _PHASE.sub("", change.name).startswith("evaluation.")],
        code,
        game,
        sorted({name for _, attempt in attempts for name in attempt.get("met") or ()}),
        lineage,
    )


def _flat_spec(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return a spec's values by dotted key, without credentials and the keys that only name it."""
    return dict(_flat(redaction.redact(data), ()))


def digest(value: Any, length: int = 6) -> str:
    """Return a short name for plain data."""
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:length]


def unlike_keys(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all these tables."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if len({_canonical(table.get(key)) for table in tables}) > 1]


def as_text(value: Any) -> str:
    """Return a value of a spec as text that keeps all its digits."""
    if value is None or isinstance(value, str):
        return "unset" if value is None else value
    return json.dumps(value, ensure_ascii=False, default=str)


def _canonical(value: Any) -> str:
    """Return text that depends neither on the order of keys nor on writing 1 as 1.0."""
    if isinstance(value, Mapping):
        return str(sorted((str(key), _canonical(member)) for key, member in value.items()))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_canonical, value))}]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _flat(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if path in [("phases",), ("algorithm", "intrinsic_rewards")] and isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict) and not redaction.is_variable(value):
        is_top = not path or (len(path) == 2 and path[0] == "phases")
        for key, member in value.items():
            if not (is_top and key in _LABELS):
                yield from _flat(member, (*path, key))
    elif value is not None:
        yield ".".join(map(str, path)), value


def _bears(key: str, knows_game: bool) -> bool:
    """Return whether a key bears on what a run learns. A path does if its build is unknown."""
    key = _PHASE.sub("", key)
    if key.startswith("env."):
        return changes_game(key) or (key == "env.path" and not knows_game)
    return key.partition(".")[0] not in _LABELS and not _INCIDENTAL.match(key)


def _is_resource(key: str) -> bool:
    return _PHASE.sub("", key).startswith(_RESOURCES)


def _relate_parents(
    run: RunFolder, of_sweep: Mapping[str, Any], spec: dict[str, Any], borrowed: dict[str, str]
) -> None:
    """Let seeds agree that each start from a parent of their own, in `spec` and `borrowed`.

    Such a parent is the same seed of another run, or for a phase by itself, the phase before it.
    """
    own_seed = re.compile(rf"[-/\\]seed-{run.summary().get('seed')}$")
    for key in [key for key in spec if key.endswith("init_from.run")]:
        path = str(spec[key])
        if path != of_sweep.get(key) and own_seed.search(path):
            spec[key] = own_seed.sub("", path)
            borrowed.pop(key, None)
        elif path.startswith("../"):
            phases = RunFolder(run.path.parent).phases()
            for before in (one for one, other in pairwise(phases) if other.path == run.path):
                borrowed[key] = setting_of(before).key


def _trained_attempts(
    phase: RunFolder, spec: dict[str, Any], prefix: str
) -> list[tuple[Mapping[str, Any], dict[str, Any]]]:
    """Return each attempt of which some training was kept, with the spec that it had.

    The specs come from undoing the attempts' changes, from the last one back.
    """
    found = []
    kept_until = phase.summary().get("env_steps") or float("inf")
    for attempt in reversed(attempts_of(phase)):
        start = attempt.get("env_steps")
        if start is None or start < kept_until:
            found.append((attempt, spec))
            kept_until = kept_until if start is None else start
        for change in redaction.redact(attempt.get("changes") or []):
            key = prefix + change["key"]
            spec = {k: v for k, v in spec.items() if not f"{k}.".startswith(f"{key}.")}
            spec |= _flat(change["from"], tuple(key.split(".")))
    return found[::-1]


def _place(env_steps: int | None) -> str:
    return "a resume" if env_steps is None else f"{env_steps:,} env steps"


def _spec_changes(specs: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[Change]:
    for (_, before), (place, after) in pairwise(specs):
        for key in sorted(before.keys() | after.keys()):
            was = _canonical(before.get(key))
            is_free = _PHASE.sub("", key).startswith((_STOP, _RESOURCES))
            if was != _canonical(after.get(key)) and not is_free:
                yield Change(key, was, as_text(before.get(key)), place)


def _code(attempts: Sequence[tuple[str, Mapping[str, Any]]]) -> tuple[dict[str, str], list[Change]]:
    """Return the last version of each file that the attempts ran, and the earlier versions."""
    files: dict[str, str] = {}
    changes = []
    for place, attempt in attempts:
        for name, checksum in sorted((attempt.get("code") or {}).items()):
            if (was := files.get(name, checksum)) != checksum:
                changes.append(Change(name, was, f"version {was[:6]}", place))
            files[name] = checksum
    return files, changes


def _game(
    attempts: Sequence[tuple[str, Mapping[str, Any]]],
) -> tuple[Mapping[str, str] | None, list[Change]]:
    """Return the last fork or build that the attempts played, and the earlier ones."""
    games = [
        (place, each.get("game")) for place, each in attempts if each.get("env_steps") is not None
    ]
    changes = [
        Change("game", was, describe_game(before), place)
        for (_, before), (place, after) in pairwise(games)
        if (was := (before or {}).get("digest", "")) != (after or {}).get("digest", "")
    ]
    return games[-1][1] if games else None, changes


def _guests(phase: RunFolder, spec: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """Return the checksum of each guest's weights, by the key that names its run."""
    found = {}
    for name in phase.storage.child("guests").names():
        if (key := f"{prefix}population.guests.{name}.run") in spec:
            with contextlib.suppress(InputError):
                first = phase.guest(name).read_weights("latest")
                sums = [formats.checksum(first.arrays), *first.notes.get("others", ())]
                found[key] = digest(sums, 64) if sums[1:] else sums[0]
    return found
