"""Chooses between the compiled engine and DeepMind's Lua engine."""

import functools
import logging

from envs.errors import EnvSetupError, suggest
from envs.meltingpot.games import SubstrateGames
from envs.meltingpot.lua_engine import LuaGames
from envs.meltingpot.names import COMPILED_SUBSTRATES, ENGINES
from envs.meltingpot.substrate import Substrate

logger = logging.getLogger(__name__)


def make_games(
    substrate: Substrate, count: int, engine: str, deterministic: bool
) -> SubstrateGames:
    """Return `count` games on the engine that is asked for. A fallback to Lua is logged once."""
    chosen, note = choose_engine(substrate, engine, deterministic)
    if note:
        _log_once(note)
    if chosen == LuaGames.engine:
        return LuaGames(substrate, count, deterministic)
    from envs.meltingpot.compiled.games import CompiledGames

    return CompiledGames(substrate, count)


def choose_engine(substrate: Substrate, engine: str, deterministic: bool) -> tuple[str, str | None]:
    """Return "compiled" or "lua", and a sentence if "auto" has had to fall back to Lua.

    Raise `EnvSetupError` if "compiled" is asked for but would not play the same game.
    """
    if engine not in ENGINES:
        raise EnvSetupError(f"There is no engine '{engine}'. {suggest(engine, ENGINES)}")
    if engine == "lua":
        return engine, None
    if (reason := _why_not_compiled(substrate, deterministic)) is None:
        return "compiled", None
    if engine == "compiled":
        raise EnvSetupError(
            f"The compiled engine cannot play {substrate.name}, because {reason}. "
            "Choose the engine auto or lua."
        )
    return "lua", f"{substrate.name} runs on the slower Lua engine, because {reason}."


def _why_not_compiled(substrate: Substrate, deterministic: bool) -> str | None:
    is_users = substrate.variant.config is not None or not substrate.package.is_stock
    if not (substrate.is_stock_level if is_users else substrate.name in COMPILED_SUBSTRATES):
        return f"its level, {substrate.level_name}, is not compiled"
    if not deterministic:
        return "deterministic is off, and the compiled engine has no other mode"
    if not substrate.package.has_stock_rules:
        return "Melting Pot's Lua files or its builder are not those of version 2.4.1"
    # These load Numba, which the Lua engine does without.
    from envs.meltingpot.compiled.config import NotCompilableError
    from envs.meltingpot.compiled.games import CompiledGames

    try:
        CompiledGames(substrate, 0)
    except NotCompilableError as error:
        return str(error)
    return None


@functools.cache
def _log_once(note: str) -> None:
    logger.warning(note)
