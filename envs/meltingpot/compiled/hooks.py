"""The engine's calls into a level. Each calls the hook of its name in a piece's components.

The functions here are only names. When Numba compiles a call to one, it gets a function that is
written for the level whose world it is given, with one test for each component that has the hook.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from numba.extending import overload
from numba.np.numpy_support import as_dtype

from envs.compiling import OPTIONS
from envs.meltingpot.compiled.component import Level
from envs.meltingpot.compiled.rules import prefab_of
from envs.meltingpot.compiled.world import Piece, World

F = TypeVar("F", bound=Callable[..., Any])


def _hook(declared: F) -> F:
    """Make compiled calls of `declared` go to the level's components."""
    parameters = list(inspect.signature(declared).parameters)
    is_hot = declared.__name__ in ("update", "run_rule")

    @overload(declared, jit_options=OPTIONS | {"forceinline": is_hot}, strict=False)
    def for_level(*types: Any) -> Callable[..., Any]:
        level = Level.of_world(as_dtype(types[0]))
        return _write(declared.__name__, parameters, level)

    return declared


def _write(name: str, parameters: list[str], level: Level) -> Callable[..., Any]:
    """Return a function that calls this hook, or for `run_rule` the rule of the given number."""
    if name == "run_rule":
        calls = [(f"rule == {number}", *rule) for number, rule in enumerate(level.rules, 1)]
        further = []
    else:
        having = [each for each in level.components if hasattr(each, name)]
        calls = [(f"piece.components & {level.bit(c)}", c, getattr(c, name)) for c in having]
        further = parameters[2:]
    lines = [f"def {name}({', '.join(parameters)}):", " is_blocked = False"]
    namespace: dict[str, Any] = {"__name__": __name__, "prefab_of": prefab_of}
    for index, (test, component, function) in enumerate(calls):
        namespace[f"function_{index}"] = function
        settings = f"prefab_of(world, piece).{component.field_name()}"
        call = f"function_{index}({', '.join(['world', 'piece', settings, *further])})"
        lines.append(f" if {test}: {'is_blocked |= ' if name == 'on_hit' else ''}{call}")
    exec("\n".join([*lines, " return is_blocked"]), namespace)
    written: Callable[..., Any] = namespace[name]
    return written


@_hook
def start(world: World, piece: Piece) -> None:
    """The piece has just been created, with all its variables at zero. Others may be missing."""


@_hook
def post_start(world: World, piece: Piece) -> None:
    """All the episode's pieces have been created."""


@_hook
def update(world: World, piece: Piece) -> None:
    """A step begins. The updaters run afterwards."""


@_hook
def on_enter(world: World, piece: Piece, avatar: Piece) -> None:
    """The piece and an avatar have come to share a cell, also by a move that was blocked."""


@_hook
def on_leave(world: World, piece: Piece, avatar: Piece) -> None:
    """The piece and an avatar no longer share a cell, or one of them tries to move."""


@_hook
def on_hit(world: World, piece: Piece, hitter: Piece, hit: int) -> bool:
    """A beam has reached the piece. Return whether it stops there."""
    raise NotImplementedError


@_hook
def on_zap(world: World, piece: Piece, victim: Piece) -> None:
    """This avatar's beam has taken another out of play. Only paintball's rules call it."""


@_hook
def on_state_change(world: World, piece: Piece, old_state: int) -> None:
    """The piece has entered a state, which may be the one that it was in."""


@_hook
def on_avatar_change(world: World, piece: Piece, has_respawned: bool) -> None:
    """The avatar that the piece is attached to has left the game, or come back."""


@_hook
def observe(world: World, piece: Piece) -> None:
    """The frame is over, and this avatar is to write its player's observations."""


@_hook
def run_rule(world: World, piece: Piece, rule: int) -> None:
    """An updater has reached the piece. `rule` is a place in `Level.rules`, counted from 1."""
