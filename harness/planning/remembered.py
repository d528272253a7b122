"""The fork or build that a run has played, and whether that is the one at hand."""

import contextlib
from typing import Any

from envs.digests import GameIdentity
from envs.errors import EnvSetupError
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of
from harness.spec import sources
from harness.spec.blocks.environment import EnvSpec
from harness.spec.model import Spec
from harness.store.run_folder import RunFolder
from harness.usercode import copies, files, session
from harness.usercode.naming import Named, inner_runs


def game_of(env: EnvSpec) -> GameIdentity | None:
    """Return the fork of Melting Pot or the Unity build of an `env` block, if it has one."""
    try:
        return kind_of(env).game_identity()
    except EnvSetupError as error:
        raise InputError(str(error)) from None


def check_game(run: RunFolder, spec: Spec, game: GameIdentity | None) -> bool:
    """Return whether `game` is not the one that a run last played, and refuse that unless asked.

    A folder of seeds or trials passes if any of its runs has played it.
    """
    if spec.sweep and {"env", "env.path", "env.fork"} & spec.sweep.parameters.keys():
        return False  # Each trial is checked as it goes on.
    lasts = (each.summary().get("attempts", [])[-1:] for each in [run, *inner_runs(run)])
    played = [each.get("game") for last in lasts for each in last if each.get("code") is not None]
    if build := getattr(spec.env, "path", None):
        if not (game and any(played)):  # One of the two was not at hand, or is not recorded.
            return _is_other_build(run, spec.env, build, game)
    elif not played:
        return False
    if _digest(game) in map(_digest, played):
        return False
    now = session.current()
    if not (now.accept_changes or now.names_game):
        was, name = played[-1], game and game["name"]
        if was and was["name"] == name:
            problem = f"{name} has changed since {run.path} was last trained in it"
        else:
            problem = f"{run.path} was trained in {_named(was)}, but would now play {_named(game)}"
        raise InputError(
            f"{problem}. Go back to that game, or {now.advice('accept_changes')} to play this one. "
            "What comes of it then counts as another game's."
        )
    return True


def game_changed_since(
    run: RunFolder, env_steps: int, spec: Spec, game: GameIdentity | None
) -> bool:
    """Return whether the game or its modules differ from those that led to this env step."""
    attempts = run.summary().get("attempts", [])
    before = [each for each in attempts if (each.get("env_steps") or 0) < env_steps]
    last = before[-1] if before else {}
    named = Named().add_spec({"env": spec.to_data()["env"]})
    wanted = files.wanted_by(named.references, named.texts)
    code = last["code"] if last.get("code") is not None else copies.record_of(run, wanted)
    now = files.digests(files.gather(wanted, files.on_search_path([])))
    is_known = last.get("code") is not None and (last.get("game") or not hasattr(spec.env, "path"))
    return any(code.get(name, each) != each for name, each in now.items()) or bool(
        is_known and _digest(last.get("game")) != _digest(game)
    )


def _is_other_build(run: RunFolder, env: EnvSpec, path: str, game: GameIdentity | None) -> bool:
    """Return whether a build differs from the one that is now at the path in the run's spec."""
    if (stored := sources.find(run.path).drafts[0].get("env", "path")) == path:
        return False
    with contextlib.suppress(InputError):
        return not game or _digest(game_of(env.model_copy(update={"path": stored}))) != _digest(
            game
        )
    return True


def _digest(game: Any) -> object:
    return game.get("digest") if isinstance(game, dict) else None


def _named(game: Any) -> str:
    return (
        f"the game {game.get('name')}"
        if isinstance(game, dict)
        else "its game without a fork or build"
    )
