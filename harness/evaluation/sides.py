"""Loads who is to be evaluated: a run's saved policies, or a script."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from envs.references import extend_search_path
from harness.data.plan import FrozenPolicy, Plan
from harness.errors import InputError
from harness.evaluation.records import Side
from harness.metrics.scores import changes_game
from harness.planning import pairing, planner, remembered, warm_start
from harness.planning.checks.partners import script_problem
from harness.planning.lessons import lessons_reached
from harness.planning.scenarios import with_bots_in
from harness.rollout.adapters.kind import kind_of
from harness.spec import resolving, sources
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.draft import Setting
from harness.spec.resolving import Phase
from harness.spec.section import is_reference
from harness.spec.sources import Experiment, Source
from harness.spec.yaml_text import dotted
from harness.store import exposure
from harness.store.evaluations import SideRecord, script_record, weights_record
from harness.store.run_folder import RunFolder
from harness.store.weights import SavedWeights, find
from harness.usercode import admitting, copies, files
from harness.usercode.naming import Named

# These keys bear only on training, and may name code or runs that are not at hand.
_TRAINING_ONLY = (
    *("callbacks", "curriculum", "evaluation", "init_from", "population", "resources"),
    *("seeds", "self_play", "shaping", "substrates", "sweep"),
    *("policies.frozen", "algorithm.intrinsic_rewards"),
)
_SETTABLE = ("env", "faults", "python_path")


def from_run(
    run: RunFolder, label: str, weights: str, settings: Sequence[Setting], bots: str | None
) -> list[Side]:
    """Load one run's weights: one side, or for `all` one for each checkpoint that it has kept.

    A run with phases stands for its last phase. The game is at the lesson last reached.
    `settings` and `bots` are the user's `--set` and `--bots`.
    """
    found = find(run.path, weights)
    run = found[0].run
    source = sources.find(run.path)
    unused = [Setting.of(key, None, "evaluate") for key in _TRAINING_ONLY if "algorithm" not in key]
    admitted = admitting.admit(run, Named().add_source(source, unused).add_policies(run), settings)
    reached = lessons_reached(run, source, [s for s in settings if s.path == ("python_path",)])
    phase, plan = _plan(source, reached, settings, bots)
    game = remembered.game_of(phase.spec.env)
    is_other_game = remembered.check_game(run, phase.spec, game)
    trained = plan
    if len(kept := [s for s in settings if not changes_game(dotted(s.path))]) < len(settings):
        with contextlib.suppress(InputError):  # The changes may be what makes the game load at all.
            trained = _plan(source, reached, kept, bots)[1]
    summary = run.summary()
    met = frozenset(exposure.met_by(run))
    partners = sorted(exposure.trained_with(run))
    sides = []
    for saved in found:
        policies, env_steps = _load(saved)
        record: SideRecord = {
            **weights_record({name: each.weights for name, each in policies.items()}, env_steps),
            "weights": saved.which,
            "place": "/".join(run.path.parts[1:][-4:]),
            "lesson": summary.get("lesson"),
            "label": label,
            "run_id": summary.get("id"),
            "code": dict(admitted.code),
            "changed_code": list(admitted.changed),
            "game": game,
            "is_other_game": is_other_game,
            "game_differences": [],
            "partners": partners,
        }
        cast = [each for each in trained.trained_agents if each.policy in policies]
        side = Side(
            *(label, plan, plan.spec.env.game_parameters(), policies, cast, phase, run.path),
            record=record,
            met=met,
            seconds=summary.get("seconds", 0) / max(1, summary.get("episodes", 0)),
        )
        sides.append(_checked(side))
    return sides


def named_by_checkpoint(side: Side) -> Side:
    """Return the side with a label that tells it from its run's other checkpoints."""
    if side.checkpoint is None:
        return side
    label = f"{side.label}@{side.checkpoint}"
    return dataclasses.replace(side, label=label, record={**side.record, "label": label})


def from_script(
    script: str, experiment: Experiment, folder: Path, settings: Sequence[Setting], bots: str | None
) -> Side:
    """Return the side that is `random` or a user's script, in an experiment's game."""
    source = sources.find(experiment)
    run = admitting.admit_source(source, settings)
    phase, plan = _plan(source, [], settings, bots)
    game = remembered.game_of(phase.spec.env)
    if run:
        remembered.check_game(run, phase.spec, game)
    seconds = plan.episode_length / (10_000 if plan.engine == "compiled" else 1000)
    parameters = plan.spec.env.game_parameters()
    host = Side(script, plan, parameters, phase=phase, folder=folder, seconds=seconds)
    side = scripted(script, _checked(host))
    code = {**copies.identity(files.files_of([phase.spec])), **(side.record["code"] or {})}
    return dataclasses.replace(side, record=script_record(script, code, game))


def scripted(script: str, beside: Side) -> Side:
    """Return the side that is `random`, `idle`, a bot or a script, in another side's game."""
    plan = beside.plan
    kind = kind_of(plan.spec.env)
    code = {}
    if is_reference(script):
        here = str(Path.cwd())
        extend_search_path([here])
        if problem := script_problem(script, {}, plan):
            raise InputError(problem)
        plan = dataclasses.replace(plan, search_path=(*plan.search_path, here))
        wanted = files.wanted_by([script], [])
        code = copies.identity(files.gather(wanted, files.on_search_path([])))
    elif script not in (RANDOM, IDLE):
        if problem := kind.bot_mismatch(script, set(plan.roles.values())):
            raise InputError(f"{problem} Name a run's folder, {RANDOM}, {IDLE}, a bot or a script.")
        if problem := kind.why_no_bots([script], "--bots"):
            raise InputError(f"{script} cannot play. {problem}")
    record = script_record(script, code)
    return dataclasses.replace(
        beside, label=script, plan=plan, policies=None, cast=None, record=record, met=frozenset()
    )


def _plan(
    source: Source, reached: Sequence[Setting], settings: Sequence[Setting], bots: str | None
) -> tuple[Phase, Plan]:
    """Resolve a spec without the keys for training. `reached` sets the lessons' parameters."""
    for setting in settings:
        if setting.path[0] not in _SETTABLE:
            raise InputError(
                f"--set {setting.path[0]} has no effect on an evaluation. "
                f"Set only keys of {', '.join(_SETTABLE)}."
            )
        if setting.path == ("env", "device"):
            raise InputError(
                "An evaluation plays on a GPU with --num-gpus 1. Leave out env.device."
            )
        if setting.path == ("env", "base_port"):
            raise InputError("An evaluation's players take free ports. Leave out env.base_port.")
    unused = list(_TRAINING_ONLY)
    if any(setting.path[:2] in [("env", "roles"), ("env", "players")] for setting in settings):
        unused += ["policies", "env.players", "env.roles"]  # They may name players that are gone.
    dropped = [Setting.of(key, None, "evaluate") for key in unused]
    dropped.append(Setting(("stop",), {"env_steps": 1}, "evaluate"))
    source = dataclasses.replace(source, drafts=source.drafts[:1])
    (phase,) = resolving.resolve(source, [*dropped, *reached, *settings])
    if phase.spec.env.wanted_device != "auto":  # That says only where training plays.
        env = phase.spec.env.model_copy(update={"device": "auto"})
        phase = dataclasses.replace(phase, spec=phase.spec.model_copy(update={"env": env}))
    plan = with_bots_in(bots, planner.make_plan(phase, local=False))
    plan = plan.in_game(kind_of(plan.spec.env).for_evaluation())
    spec = phase.spec.model_copy(update={"env": plan.spec.env})
    return dataclasses.replace(phase, spec=spec), plan


def _checked(side: Side) -> Side:
    """Return the side, unless its game lacks its bots, or its policies do not fit."""
    plan, policies = side.plan, side.policies or {}
    for policy in policies.values():
        if problem := pairing.changed_layers(policy.description, policy.weights):
            raise InputError(f"{problem} Restore its code, or let the run use its own copy.")
    if agents := side.unplayable(plan):
        whose = next(iter(policies)) if len(policies) == 1 else "any policy"
        raise InputError(
            f"The role or spaces of {agents[0]} are not those that {whose} of {side.folder} was "
            "trained on. Restore them, or leave out the --set that changes them."
        )
    if plan.bots and (problem := kind_of(plan.spec.env).why_no_bots(plan.bots, "--bots")):
        raise InputError(f"The game of {side.label} has bots. {problem}")
    return side


def _load(saved: SavedWeights) -> tuple[dict[str, FrozenPolicy], dict[str, int]]:
    """Return the policies with these weights, and the env steps of each."""
    descriptions = warm_start.stored_policies(saved.run, saved.policy_names())
    files = {name: saved.read(name) for name in descriptions}
    policies = {name: FrozenPolicy(descriptions[name], f.arrays) for name, f in files.items()}
    return policies, {name: file.notes.get("env_steps", 0) for name, file in files.items()}
