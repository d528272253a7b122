"""Loads what is to be evaluated: a run's saved policies, or a scripted player."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from envs.digests import GameIdentity
from envs.meltingpot.bots.catalogue import NO_OP_BOT
from envs.meltingpot.scenarios import Scenario
from envs.references import extend_search_path
from harness.data.plan import FrozenPolicy, Plan
from harness.errors import InputError
from harness.evaluation.tasks import PolicySet, for_playing
from harness.metrics.scores import changes_game
from harness.planning import planner, remembered, warm_start
from harness.planning.checks.partners import script_problem
from harness.planning.lessons import lessons_reached
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec import resolving, sources
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.draft import Setting
from harness.spec.resolving import Phase
from harness.spec.section import is_reference
from harness.spec.sources import Experiment, Source
from harness.spec.yaml_text import dotted
from harness.store import exposure, remote
from harness.store.run_folder import RunFolder
from harness.usercode import admitting, copies, files
from harness.usercode.naming import Named

# These keys bear only on training, and may name code or runs that are not at hand.
_TRAINING_ONLY = (
    *("callbacks", "curriculum", "evaluation", "init_from", "population", "resources"),
    *("seeds", "self_play", "shaping", "sweep", "policies.frozen", "algorithm.intrinsic_rewards"),
)
_SETTABLE = ("env", "faults", "python_path")
# The values of `--weights` that name no checkpoint.
SAVED_WEIGHTS = ("latest", "best")


@dataclass(frozen=True)
class EvalTarget:
    """What is evaluated: a set of policies, and the game that they were trained in."""

    label: str
    # Where its evaluations are stored.
    output_dir: Path
    policy_set: PolicySet
    phase: Phase
    # By policy: how far its weights were trained.
    env_steps: dict[str, int]
    # A rough guess at how long one episode takes.
    seconds: float
    # The env steps of the checkpoint that its weights are from, if they are from one.
    checkpoint: int | None = None
    # The scenarios and the bots that it was trained with.
    met: frozenset[str] = frozenset()
    # The `id` of its run, if it has one.
    run_id: str | None = None
    # The user's files and the fork or build, as they are played.
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)
    game: GameIdentity | None = None
    # How those differ from its training's: the names of files, and whether the game does.
    changed_code: Sequence[str] = ()
    is_other_game: bool = False

    def is_exploiter_of(self, scenario: Scenario) -> bool:
        """Return whether it was trained in this scenario, or beside one of its trained bots."""
        return not self.met.isdisjoint({scenario.name, *scenario.bots} - {NO_OP_BOT})


def from_run(
    run: RunFolder, label: str, weights: str, settings: Sequence[Setting]
) -> list[EvalTarget]:
    """Load a run's weights: one target, or for `all` one for each checkpoint that it has kept.

    A run with phases stands for its last phase. The game is at the lesson last reached.
    """
    run = warm_start.find_source(str(run.path), key=None)
    source = sources.find(run.path)
    unused = [Setting.of(key, None, "evaluate") for key in _TRAINING_ONLY if "algorithm" not in key]
    admitted = admitting.admit(run, Named().add_source(source, unused).add_policies(run), settings)
    moved = [each for each in settings if each.path == ("python_path",)]
    reached = lessons_reached(run, source, moved)
    phase, policy_set = _policy_set(source, reached, settings)
    game = remembered.game_of(phase.spec.env)
    is_other_game = remembered.check_game(run, phase.spec, game)
    trained = policy_set.plan
    if len(kept := [s for s in settings if not changes_game(dotted(s.path))]) < len(settings):
        # The changes may be what makes the game load at all.
        with contextlib.suppress(InputError):
            trained = _policy_set(source, reached, kept)[1].plan
    descriptions = warm_start.stored_policies(run)
    summary = run.summary()
    seconds = summary.get("seconds", 0) / max(1, summary.get("episodes", 0))
    met = frozenset(exposure.met_by(run))
    targets = []
    checkpoints = [None] if weights in SAVED_WEIGHTS else _checkpoints(run, weights)
    for checkpoint in checkpoints:
        policies, env_steps = _load(run, descriptions, checkpoint or weights)
        cast = [each for each in trained.trained_agents if each.policy in policies]
        loaded = PolicySet(policy_set.plan, policies, policy_set.parameters, cast)
        _check_fits(run, loaded)
        target = EvalTarget(
            *(label, run.path, loaded, phase, env_steps, seconds),
            checkpoint=int(checkpoint) if checkpoint else None,
            met=met,
            run_id=summary.get("id"),
            code=admitted.code,
            game=game,
            changed_code=admitted.changed,
            is_other_game=is_other_game,
        )
        targets.append(target)
    return targets


def uniform(experiment: Experiment, output_dir: Path, settings: Sequence[Setting]) -> EvalTarget:
    """Return the target that takes uniformly random actions in an experiment's game."""
    source = sources.find(experiment)
    run = admitting.admit_source(source, settings)
    phase, policy_set = _policy_set(source, [], settings)
    game = remembered.game_of(phase.spec.env)
    if run:
        remembered.check_game(run, phase.spec, game)
    steps_per_second = 10_000 if policy_set.plan.engine == "compiled" else 1000
    seconds = policy_set.plan.episode_length / steps_per_second
    code = copies.identity(files.files_of([phase.spec]))
    return EvalTarget(RANDOM, output_dir, policy_set, phase, {}, seconds, code=code, game=game)


def scripted(script: str, beside: EvalTarget) -> EvalTarget:
    """Return the target that is `random`, `idle`, a bot or a script, in another target's game."""
    plan = beside.policy_set.plan
    kind = kind_of(plan.spec.env)
    policy_set = beside.policy_set.scripted(script)
    code = {}
    if is_reference(script):
        here = str(Path.cwd())
        extend_search_path([here])
        if problem := script_problem(script, {}, plan):
            raise InputError(problem)
        found_here = dataclasses.replace(plan, search_path=(*plan.search_path, here))
        policy_set = dataclasses.replace(policy_set, plan=found_here)
        code = copies.identity(
            files.gather(files.wanted_by([script], []), files.on_search_path([]))
        )
    elif script not in (RANDOM, IDLE):
        if problem := kind.bot_mismatch(script, set(plan.roles.values())):
            raise InputError(f"{problem} Name a run's folder, {RANDOM}, {IDLE}, a bot or a script.")
        if problem := kind.why_no_bots([script], "--bots"):
            raise InputError(f"{script} cannot play. {problem}")
    place = beside.output_dir
    return EvalTarget(script, place, policy_set, beside.phase, {}, beside.seconds, code=code)


def check_can_meet(host: EvalTarget, others: Sequence[EvalTarget], flag: str) -> None:
    """Refuse targets that cannot play together in the host's game."""
    game = host.policy_set.plan
    if len(game.assignment) == 1:
        raise InputError(f"{flag} needs a game with two agents or more. Leave it out.")
    if game.bot_slots:
        raise InputError(f"{flag} needs a game without bots. Add --set env.scenario=null.")
    for other in (each for each in others if each.policy_set.policies is not None):
        is_same_game = kind_of(game.spec.env).game == kind_of(other.policy_set.plan.spec.env).game
        if not is_same_game or _unplayable(other.policy_set, game):
            raise InputError(
                f"{host.label} and {other.label} were not trained on the same game with the "
                "same agents and observations, so they cannot play together. Leave one out."
            )


def _unplayable(policy_set: PolicySet, game: Plan) -> list[str]:
    """Return the agents of `game` that none of the set's policies can play."""
    agents = [agent for agent in game.assignment if agent not in game.bot_slots]
    return [str(agent) for agent in agents if not policy_set.candidates(agent, game)]


def _check_fits(run: RunFolder, policy_set: PolicySet) -> None:
    for policy in (policy_set.policies or {}).values():
        if problem := warm_start.changed_layers(policy.description, policy.weights):
            raise InputError(f"{problem} Restore its code, or let the run use its own copy.")
    if agents := _unplayable(policy_set, policy_set.plan):
        names = list(policy_set.policies or {})
        whose = names[0] if len(names) == 1 else "any policy"
        raise InputError(
            f"The role or spaces of {agents[0]} are not those that {whose} of {run.path} was "
            "trained on. Restore them, or leave out the --set that changes them."
        )


def _checkpoints(run: RunFolder, wanted: str) -> list[str]:
    """Return the names of the checkpoints that `wanted` stands for: `all`, or env steps."""
    remote.fetch(run.path / "checkpoints", without=())
    kept = run.checkpoints.completed()
    if found := [name for name in kept if wanted == "all" or int(name) == int(wanted)]:
        return found
    if not kept:
        raise InputError(f"{run.path} has kept no checkpoint. Leave out --weights.")
    raise InputError(
        f"{run.path} has no checkpoint at {wanted} env steps. Give --weights all, or one of "
        f"{', '.join(str(int(name)) for name in kept)}."
    )


def _load(
    run: RunFolder, descriptions: dict[str, PolicyDescription], weights: str
) -> tuple[dict[str, FrozenPolicy], dict[str, int]]:
    """Return the policies with `latest`, `best` or a checkpoint's weights, and their env steps."""
    if weights in SAVED_WEIGHTS:
        files = {name: run.policy(name).read_weights(weights) for name in descriptions}
        policies = {name: FrozenPolicy(descriptions[name], f.arrays) for name, f in files.items()}
        return policies, {name: file.notes.get("env_steps", 0) for name, file in files.items()}
    saved = run.checkpoints.load(weights).snapshot
    policies = {n: FrozenPolicy(descriptions[n], s.weights) for n, s in saved.policies.items()}
    return policies, dict.fromkeys(policies, saved.env_steps)


def _policy_set(
    source: Source, reached: Sequence[Setting], settings: Sequence[Setting]
) -> tuple[Phase, PolicySet]:
    """Resolve a spec for playing only, and return it with a `PolicySet` that has no weights.

    `reached` sets the parameters of the lessons reached, and `settings` are the user's `--set`.
    """
    for setting in settings:
        if setting.path[0] not in _SETTABLE:
            raise InputError(
                f"--set {setting.path[0]} has no effect on an evaluation. "
                f"Set only keys of {', '.join(_SETTABLE)}."
            )
        if setting.path == ("env", "base_port"):
            raise InputError("An evaluation's players take free ports. Leave out env.base_port.")
    source = dataclasses.replace(source, drafts=source.drafts[:1])
    dropped = [Setting.of(key, None, "evaluate") for key in _TRAINING_ONLY]
    if any(setting.path[:2] in [("env", "roles"), ("env", "players")] for setting in settings):
        # That block may name players that the changed game lacks.
        dropped += [Setting.of(key, None, "evaluate") for key in ("policies", "env.players")]
        dropped.append(Setting(("env", "roles"), None, "evaluate"))
    dropped.append(Setting(("stop",), {"env_steps": 1}, "evaluate"))
    (phase,) = resolving.resolve(source, [*dropped, *reached, *settings])
    plan = for_playing(planner.make_plan(phase, local=False))
    return phase, PolicySet(plan, None, plan.spec.env.game_parameters())
