"""Reads the flags of `evaluate`, and turns them into evaluations. Nothing is played here."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from envs.meltingpot.bots import catalogue
from envs.meltingpot.variant import Variant
from harness.errors import InputError
from harness.evaluation import matches, sides
from harness.evaluation.records import Rules, Side
from harness.evaluation.results import Evaluation
from harness.metrics.scores import has_scale
from harness.planning import scenarios
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.blocks.reporting import OWN
from harness.spec.draft import Setting
from harness.spec.quantities import ALL, as_name
from harness.spec.section import is_reference
from harness.store import remote, run_folder
from harness.store.baselines import Baselines, find_baselines, table_name
from harness.store.evaluations import EVALUATIONS
from harness.store.run_folder import RunFolder
from harness.store.storage import StorageError
from harness.store.weights import trained_runs_in
from harness.text import short_names

# The keys of `env` that make a variant of a substrate.
_VARIANT_KEYS = {"roles", *(each.name for each in dataclasses.fields(Variant))}


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags that say what `evaluate` is to play, and where the results go."""

    # Folders or URLs, or a script alone. In cross-play, scripts can join the runs.
    runs: Sequence[str]
    rules: Rules
    scenarios: Sequence[str]
    # `latest`, `best`, a checkpoint's env steps, or `all` for each kept checkpoint.
    weights: str
    cross_play: bool
    # For line-ups: who fills the other slots and with which weights, and how many the run fills.
    partner: str | None
    with_weights: str | None
    players: Sequence[int]
    settings: Sequence[Setting]
    bots: str | None
    baselines: str | None
    # The game of a script that plays alone.
    experiment: str | None
    results_dir: str | None
    wandb: bool

    def evaluations(self, warn: Callable[[str], None]) -> list[Evaluation]:
        """Load who plays, and return the evaluations. Raise `InputError` for what is refused."""
        self._check_flags()
        first, *others = self.runs
        is_script = first == RANDOM or (is_reference(first) and _is_script(first))
        is_alone = is_script and not (others or self.cross_play)
        evaluations = self._of_script(first) if is_alone else self._of_runs(warn)
        self._check_uses(evaluations)
        if is_alone:
            remote.check_writable(evaluations[0].folders[0])
        else:
            self._move_read_only(evaluations, warn)
        for evaluation in evaluations if self.suites else ():
            evaluation.go_on(self.rules)
        return evaluations

    @functools.cached_property
    def suites(self) -> list[RunFolder]:
        """The folders that are given, if any of them is a suite that is to play scenarios."""
        if self.cross_play or self.partner or any(map(_is_script, self.runs)):
            return []
        given = list({run.path: run for run in map(run_folder.open_run, self.runs)}.values())
        return given if any(folder.is_suite() for folder in given) else []

    def _check_flags(self) -> None:
        """Refuse flags that do not go together."""
        if self.players and not self.partner:
            raise InputError(
                "--players is for line-ups. Say who plays the other slots with --with."
            )
        if self.cross_play and self.partner:
            raise InputError("--cross-play and --with do not go together. Choose one.")
        flag = "--with" if self.partner else "--cross-play" if self.cross_play else None
        if flag and (self.scenarios or self.baselines):
            raise InputError(f"{flag} is in the runs' own game. Drop the flags for scenarios.")
        if self.with_weights and (not self.partner or _is_script(self.partner)):
            raise InputError("--with-weights is for a run that --with names. Leave it out.")
        if self.cross_play and self.rules.video:
            raise InputError("--cross-play makes no video. For one, play two runs with --with.")
        if RANDOM in self.runs and len(self.runs) > 1 and not self.cross_play:
            raise InputError(f"`{RANDOM}` goes alone. To play a run against it, add --cross-play.")

    def _of_script(self, script: str) -> list[Evaluation]:
        """Return the evaluations of a script: one for `--exp`, or one for each substrate."""
        if self.rules.greedy or self.weights != "latest":
            raise InputError(
                f"`{script}` has no weights and no greedy actions. Leave those flags out."
            )
        folder = self._results_dir / as_name(script)

        def side_in(game: str) -> Side:
            return sides.from_script(script, game, folder, self.settings, self.bots)

        if self.experiment:
            side, runs = side_in(self.experiment), self._partner_runs()
            return self._of_side(side, self._partners(runs, {r.path: r.path.name for r in runs}))
        if not self.scenarios or OWN in self.scenarios:
            raise InputError(f"`{script}` needs a game. Give --scenario NAME, or --exp NAME|FILE.")
        by_substrate: dict[str, list[str]] = {}
        for name, scenario in scenarios.choose(self.scenarios, None).items():
            by_substrate.setdefault(scenario.substrate if scenario else "", []).append(name)
        return [self._in_scenarios(side_in(game), names) for game, names in by_substrate.items()]

    def _of_runs(self, warn: Callable[[str], None]) -> list[Evaluation]:
        """Return the evaluations of trained runs. A sweep's folder stands for the runs in it."""
        if self.experiment:
            raise InputError(f"--exp and its game are for `evaluate {RANDOM}`. A run has its own.")
        scripts = [name for name in self.runs if self.cross_play and _is_script(name)]
        given = [run_folder.open_run(place) for place in self.runs if place not in scripts]
        runs = {run.path: run for folder in given for run in trained_runs_in(folder) or [folder]}
        # Labels are chosen together, so that a partner's differs from the runs'.
        others = self._partner_runs()
        paths = list(dict.fromkeys([*runs, *(each.path for each in others)]))
        labels = dict(zip(paths, short_names(paths), strict=True)) if paths else {}
        if self.suites:
            return self._of_suites({labels[path]: run for path, run in runs.items()}, warn)
        loaded = [
            side
            for path, run in runs.items()
            for side in sides.from_run(run, labels[path], self.weights, self.settings, self.bots)
        ]
        if self.weights == ALL and (self.cross_play or self.partner):
            loaded = list(map(sides.named_by_checkpoint, loaded))
        if not self.cross_play:
            partners = self._partners(others, labels)
            return [each for side in loaded for each in self._of_side(side, partners)]
        if not loaded or len(loaded) + len(scripts) < 2:
            raise InputError(
                "--cross-play needs two runs or more. Name them, or a folder of seeds, or one run "
                f"and `{RANDOM}`."
            )
        folders = [given[0].path] if len(given) == 1 else list({s.folder: 0 for s in loaded})
        loaded += [sides.scripted(name, loaded[0]) for name in dict.fromkeys(scripts)]
        pairs = matches.cross_play(loaded, self.rules)
        return [Evaluation("cross_play", loaded, pairs, folders, self.settings)]

    def _of_suites(
        self, runs: Mapping[str, RunFolder], warn: Callable[[str], None]
    ) -> list[Evaluation]:
        """Return each run's scenarios: by default those that make its substrate's score.

        A run that cannot be loaded holds up no other.
        """
        if not (self.scenarios or self._baselines):
            raise InputError(
                "A suite is scored beside DeepMind's results. Add --baselines with their table or "
                "`download`, or choose what to play with --scenario."
            )
        named = scenarios.choose(self.scenarios or ["all"], None)
        if not self.scenarios:
            named = {n: each for n, each in named.items() if has_scale(n, self._baselines.get(n))}
        evaluations, problems = [], {}
        for label, run in runs.items():
            try:
                for side in sides.from_run(run, label, self.weights, self.settings, self.bots):
                    substrate = kind_of(side.plan.spec.env).substrate
                    own = [
                        n for n, each in named.items() if not each or each.substrate == substrate
                    ]
                    if own or not self.scenarios:
                        evaluations.append(self._in_scenarios(side, own))
            except InputError as error:
                problems[label] = str(error)
        if not evaluations:
            raise InputError([*problems.values(), "No run is of those scenarios' substrates."][0])
        for label, problem in problems.items():
            warn(f"{label} is left out: {problem}")
        return evaluations

    def _partner_runs(self) -> list[RunFolder]:
        """Return the runs that `--with` names, if it names any."""
        if not self.partner or _is_script(self.partner):
            return []
        folder = run_folder.open_run(self.partner)
        return trained_runs_in(folder) or [folder]

    def _partners(self, runs: Sequence[RunFolder], labels: Mapping[Path, str]) -> list[Side]:
        # A checkpoint's env steps are the evaluated run's, and would mean nothing for its partner.
        weights = self.with_weights or ("best" if self.weights == "best" else "latest")
        return [
            sides.named_by_checkpoint(side)
            for run in runs
            for side in sides.from_run(run, labels[run.path], weights, self.settings, self.bots)
        ]

    def _of_side(self, side: Side, partners: Sequence[Side]) -> list[Evaluation]:
        """Return a side's line-ups, or else its scenarios. `partners` are `--with`'s runs."""
        if self.partner is None:
            return [self._in_scenarios(side, self.scenarios or [OWN])]
        evaluations = []
        for partner in partners or [sides.scripted(self.partner, side)]:
            pair, line_ups = (
                [side, partner],
                matches.line_ups(side, partner, self.players, self.rules),
            )
            evaluations.append(Evaluation("line_ups", pair, line_ups, [side.folder], self.settings))
        return evaluations

    def _in_scenarios(self, side: Side, names: Sequence[str]) -> Evaluation:
        played, skipped = matches.in_scenarios(side, names, self.rules)
        evaluation = Evaluation("scenarios", [side], played, [side.folder], self.settings)
        if not played or skipped or any(match.scenario for match in played):
            given = [each.path[:2] for each in self.settings if each.value is not None]
            keys = [path[-1] for path in given if path[0] == "env" and path[-1] in _VARIANT_KEYS]
            if keys and OWN not in names:
                raise InputError(
                    f"A scenario is always played as DeepMind defined it, so --set env.{keys[0]} "
                    "would have no effect. Leave it out, or add --scenario own."
                )
            every = list(scenarios.choose(["all"], side.plan))
            evaluation.score_on(every, skipped, self._baselines, table_name(self.baselines))
        return evaluation

    def _check_uses(self, evaluations: Sequence[Evaluation]) -> None:
        """Refuse flags that these evaluations have no use for."""
        everyone = [side for each in evaluations for side in each.sides]
        for side in everyone:
            if self.rules.video and (problem := kind_of(side.plan.spec.env).why_no_video()):
                raise InputError(f"--video: {problem}")
        has_bots = any(side.bot or side.plan.bot_slots for side in everyone)
        is_unused = self.baselines or (self.bots and not has_bots)
        if is_unused and not any(each.scored for each in evaluations):
            raise InputError(
                "--baselines and --bots are for scenarios. Add --scenario, or drop them."
            )
        is_final = everyone[0].policies and everyone[0].checkpoint is None
        if self.wandb and not (is_final and evaluations[0].kind == "scenarios"):
            raise InputError("--wandb adds a trained run's final scores to it. Leave it out here.")

    def _move_read_only(
        self, evaluations: Sequence[Evaluation], warn: Callable[[str], None]
    ) -> None:
        """Give the results of each run that is read-only another place."""
        folders = dict.fromkeys(folder for each in evaluations for folder in each.folders)
        closed = [folder for folder in folders if not _is_writable(folder / EVALUATIONS)]
        if not closed:
            if self.results_dir:
                raise InputError(
                    "--results-dir is for `random` and for read-only runs. Leave it out."
                )
            return
        if self.wandb:
            raise InputError(f"--wandb writes to {closed[0]}, which is read-only. Leave it out.")
        if not _is_writable(spare := self._results_dir):
            if self.results_dir:
                raise InputError(
                    f"--results-dir: {spare} cannot be written to. Name another folder."
                )
            spare = Path(tempfile.mkdtemp(prefix="marl-harness-"))
        for folder in closed:
            place = spare.joinpath("read-only", *folder.parts[1:][-3:])
            warn(f"{folder} is read-only, so its results are stored in {place}.")
            for evaluation in evaluations:
                try:
                    evaluation.files.divert(folder, place)
                except StorageError as error:
                    warn(f"A report will not find them. {error}")

    @property
    def _results_dir(self) -> Path:
        return remote.locate(self.results_dir or "results")

    @functools.cached_property
    def _baselines(self) -> Baselines:
        return find_baselines(self.baselines) or {}


def _is_script(name: str) -> bool:
    """Return whether a name is `random`, or else is no folder and is `idle`, a bot or a script."""
    if name == RANDOM or remote.is_url(name) or remote.locate(name).exists():
        return name == RANDOM
    return name == IDLE or is_reference(name) or catalogue.may_be_bot(name)


def _is_writable(folder: Path) -> bool:
    """Return whether files can be made in a folder, which need not exist yet."""
    try:
        remote.check_writable(folder)
        tempfile.TemporaryFile(dir=next(filter(os.path.exists, [folder, *folder.parents]))).close()
    except (InputError, OSError):
        return False
    return True
