"""Lets a person play one slot of a Melting Pot game in a window."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from envs.meltingpot import SUBSTRATES
from envs.meltingpot.games import SubstrateGames
from harness.errors import InputError, RunError
from harness.evaluation import sides
from harness.evaluation.matches import in_scenarios
from harness.evaluation.playing import MatchPlay
from harness.evaluation.records import Match, Rules
from harness.rollout.adapters.arrays import ArrayAdapter
from harness.rollout.adapters.kind import kind_of
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import Group
from harness.spec.blocks.partners import RANDOM
from harness.spec.draft import Setting
from harness.store import run_folder
from harness.store.weights import find, only

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

# The keys of the actions that all substrates have, with what each does.
_COMMON_KEYS = {
    ("move", 1): (("w", "up"), "forward"),
    ("move", 2): (("d", "right"), "step right"),
    ("move", 3): (("s", "down"), "back"),
    ("move", 4): (("a", "left"), "step left"),
    ("turn", -1): (("q",), "turn left"),
    ("turn", 1): (("e",), "turn right"),
}
_OTHER_KEYS = ("space", *"1234567890", *"zxcvbnmfghjklrtyuiop")
_HEIGHT, _MARGIN = 528, 8


class _QuitError(Exception):
    """The person has closed the window."""


def load_match(
    run: str, scenario: str, bots: str | None, weights: str, seed: int, settings: Sequence[Setting]
) -> Match:
    """Return the episode to play, beside a run's policies or in a substrate beside random ones."""
    if run in SUBSTRATES and not Path(run).exists():
        side = sides.from_script(RANDOM, run, Path(), settings, bots)
    else:
        saved = only(find(run_folder.open_run(run).path, weights))
        (side,) = sides.from_run(saved.run, run, saved.which, settings, bots)
    if not kind_of(side.plan.spec.env).has_games:
        raise InputError("Only Melting Pot can be played from the keyboard. Name such a run.")
    matches, skipped = in_scenarios(side, [scenario], Rules(1, seed))
    name, *others = [*(match.name for match in matches), *skipped]
    if others:
        raise InputError(f"--scenario matches several. Name one, such as {name}.")
    if skipped:
        raise InputError(f"{name} cannot be played. {skipped[name]}")
    return matches[0]


def play(match: Match, player: int, fps: int) -> None:
    """Play one episode, or until the window is closed, and print each player's return."""
    if player >= (count := len(match.plan.assignment)):
        raise InputError(f"The game has {count} players, so --player must be below {count}.")
    playing = MatchPlay(match)
    playing.begin(range(1))
    window = Window(playing.loop, player, fps)
    playing.loop.listeners.append(window)
    with contextlib.suppress(_QuitError), contextlib.ExitStack() as stack:
        stack.callback(pygame.quit)
        list(playing.steps())
    if fault := playing.reply().fault:
        raise RunError(f"{fault}.")
    print(window.scores())


def keys_for(actions: Sequence[Mapping[str, int]]) -> dict[str, tuple[int, str]]:
    """Return the index of each key's action, and what it does, by pygame's name for the key."""
    keys: dict[str, tuple[int, str]] = {}
    free = iter(_OTHER_KEYS)
    for index, action in enumerate(actions):
        parts = [(name, value) for name, value in action.items() if value]
        if not parts:
            continue
        meaning = " and ".join(name if value == 1 else f"{name} {value}" for name, value in parts)
        if len(parts) == 1 and parts[0] in _COMMON_KEYS:
            names, meaning = _COMMON_KEYS[parts[0]]
            keys |= dict.fromkeys(names, (index, meaning))
        elif name := next(free, None):
            keys[name] = index, meaning
    return keys


class Window(Listener):
    """Shows a player's view beside the whole world, and turns keys into that player's action."""

    def __init__(self, loop: Loop, player: int, fps: int) -> None:
        assert isinstance(loop.adapter, ArrayAdapter)
        games = loop.adapter.games
        assert isinstance(games, SubstrateGames)
        self._games = games
        self._seats = loop.seats
        self._player = player
        self._fps = fps
        self._returns = loop.seats.returns.copy()
        self._keys = keys_for(games.substrate.action_set)
        self._held: list[str] = []
        _open_display()
        self._clock = pygame.time.Clock()
        self._font = pygame.font.Font(None, 24)
        print("\n".join(f"  {key:8}{meaning}" for key, (_, meaning) in self._keys.items()))
        print("  escape  quit", flush=True)

    def before_step(self, groups: Sequence[Group]) -> None:
        """Show the game, wait for the step's time, and write the person's action."""
        self._draw(self._games)
        self._clock.tick(self._fps)
        pressed = [self._keys[key][0] for key in self._pressed_keys() if key in self._keys]
        groups[0].behaviour.columns["action"][self._player] = pressed[-1] if pressed else 0

    def after_step(self) -> None:
        self._returns = self._seats.returns.copy()  # The seats are emptied at the episode's end.

    def scores(self) -> str:
        """Return a line with the step and the returns."""
        returns = [f"{each:g}" for each in self._returns]
        own = returns.pop(self._player)
        return f"Step {self._games.steps[0]}. You: {own}. Others: {', '.join(returns) or 'none'}."

    def _pressed_keys(self) -> list[str]:
        """Return the keys that are held, and then those that went down since the last step."""
        tapped = []
        for event in pygame.event.get():
            name = pygame.key.name(event.key) if hasattr(event, "key") else ""
            if event.type == pygame.QUIT or name == "escape":
                raise _QuitError
            if event.type == pygame.KEYDOWN:
                tapped.append(name)
                self._held.append(name)
            elif event.type == pygame.KEYUP:
                self._held = [key for key in self._held if key != name]
        return [*self._held, *tapped]

    def _draw(self, games: SubstrateGames) -> None:
        view = games.official_values("RGB", np.array([0]), np.array([self._player]))[0]
        world = pygame.surfarray.make_surface(games.world_view(0).swapaxes(0, 1))
        if box := games.player_boxes(0).get(self._player):
            pygame.draw.rect(world, "white", (box[0] - 1, box[1] - 1, box[2] + 2, box[2] + 2), 1)
        pictures = [pygame.surfarray.make_surface(view.swapaxes(0, 1)), world]
        left, right = (pygame.transform.scale_by(p, _HEIGHT / p.get_height()) for p in pictures)
        size = left.get_width() + _MARGIN + right.get_width(), _HEIGHT + 4 * _MARGIN
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
            pygame.display.set_caption(games.substrate.name)
        screen.fill("black")
        screen.blit(left, (0, 0))
        screen.blit(right, (left.get_width() + _MARGIN, 0))
        screen.blit(self._font.render(self.scores(), True, "white"), (_MARGIN, _HEIGHT + _MARGIN))
        pygame.display.flip()


def _open_display() -> None:
    """Start SDL, or raise `InputError` if it has no screen to draw on."""
    try:
        pygame.display.init()
        # Without a display, SDL falls back to drawing in memory.
        is_unseen = pygame.display.get_driver() in ("offscreen", "dummy")
    except pygame.error:
        is_unseen = True
    if is_unseen and not (os.environ.get("SDL_VIDEODRIVER") and pygame.display.get_init()):
        pygame.quit()
        raise InputError(
            "There is no display to play on. Run this on a desktop, or connect with `ssh -X`. "
            "To watch the policies without one, use `evaluate --video`."
        )
    pygame.font.init()
