"""Holds a GPU to the CPU engine in a short game, before anything is learned from it."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from envs import compiling
from envs.cache import cache_root
from envs.cuda.launching import Launcher
from envs.errors import EnvSetupError
from envs.meltingpot.compiled import frame
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.device.games import DeviceGames, Outcome
from envs.meltingpot.substrate import Substrate
from envs.seeding import episode_seed

# Enough for every game to start three episodes, and for many threads to race for the same stacks.
GAMES, EPISODE_LENGTH, STEPS = 64, 150, 320
# Tables for the first game, and tables that are full at once for a second.
_ROOMY, _CRAMPED = 2**16, 2**2
_SEED = 0
_ALL = slice(None)


def require_equal_games(substrate: Substrate, launcher: Launcher, world: np.dtype) -> None:
    """Raise `EnvSetupError` unless a card plays a substrate's level exactly as the CPU does.

    `world` is the type that its worlds have there. A pass is remembered for that machine code.
    """
    sources = [compiling.folder_for(each).name for each in (frame.play, require_equal_games)]
    drawn = list(substrate.observation_space), substrate.downsample
    key = launcher.description, sources, world.descr, drawn
    passed = cache_root() / "checked" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if passed.exists():
        return
    short = substrate.shortened(EPISODE_LENGTH)
    for stacks, steps in ((_ROOMY, STEPS), (_CRAMPED, 2)):
        games = DeviceGames(short, GAMES, launcher, stacks)
        if found := first_difference(games, steps) or _unreported_error(games):
            raise EnvSetupError(
                f"The {launcher.description} does not play {substrate.name} as the CPU does: "
                f"{found}. So it is not used. Set the device to cpu, and please report this."
            )
    with contextlib.suppress(OSError):  # Without a cache, each start checks again.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def first_difference(games: DeviceGames, steps: int, seed: int = _SEED) -> str | None:
    """Play the same games on the CPU engine, and say what differs first, if anything does."""
    engine = CompiledGames(games.substrate, games.count)
    actions = _actions(engine, steps, seed)
    found = _on_the_device(games, actions, seed)
    for step, expected in enumerate(_on_the_cpu(engine, actions, seed)):
        try:
            tensors = next(found)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return f"at step {step} it alone has raised {error!r}"
        for name, values in expected.items():
            # That sum is rounded in another order.
            is_equal = np.allclose if name.endswith("COLLECTIVE_REWARD") else np.array_equal
            if not is_equal(tensors[name].cpu().numpy(), values):
                return f"there is a difference in {name} at step {step}"
    return None


def _on_the_device(games: DeviceGames, actions: np.ndarray, seed: int) -> Iterator[dict[str, Any]]:
    games.reset(seed)
    yield games.observations()
    for row in torch.from_numpy(actions).to(games.error.device):
        results = _results(games.step(row), games.final_observations()) | games.observations()
        games.check()
        yield results


def _on_the_cpu(engine: CompiledGames, actions: np.ndarray, seed: int) -> Iterator[dict[str, Any]]:
    numbers = np.arange(len(engine.steps))

    def start(chosen: np.ndarray) -> dict[str, np.ndarray]:
        seeds = [episode_seed(seed, number) for number in numbers[chosen].tolist()]
        engine.start(chosen.tolist(), seeds)
        numbers[chosen] += len(numbers)
        return engine.observations(_ALL)

    yield start(numbers.copy())
    for row in actions:
        engine.advance(row)
        has_ended = engine.is_running == 0
        truncated = engine.truncated
        outcome = (
            engine.rewards.copy(),
            has_ended & ~truncated,
            truncated,
            engine.event_counts.copy(),
        )
        yield _results(outcome, engine.observations(_ALL)) | start(np.flatnonzero(has_ended))


def _results(outcome: tuple[Any, ...], final: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(Outcome._fields, outcome, strict=True))
    return named | {f"the final {name}": values for name, values in final.items()}


def _actions(engine: CompiledGames, steps: int, seed: int) -> np.ndarray:
    """Return actions [steps, games, players] that often repeat, so that players get far."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(len(engine.substrate.action_set), size=(steps, *engine.rewards.shape))
    for step in range(1, steps):
        np.copyto(actions[step], actions[step - 1], where=rng.random(engine.rewards.shape) < 0.5)
    return actions


def _unreported_error(games: DeviceGames) -> str | None:
    """Make the rules raise an error, and say so if it does not come through."""
    shape = games.count, len(games.substrate.agents)
    games.step(torch.full(shape, -1, device=games.error.device))
    try:
        games.check()
    except RuntimeError:
        return None
    return "an error in the rules goes unreported"
