"""Lets a person play one slot of a Melting Pot game in a window."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from envs.games import Games
from envs.meltingpot import SUBSTRATES
from envs.meltingpot.games import SubstrateGames
from harness.errors import InputError, RunError
from harness.evaluation import targets
from harness.evaluation.batch import Batch
from harness.evaluation.tasks import EpisodeJob, EvalTask, PolicySet
from harness.planning import scenarios
from harness.policy.network import PolicyNetwork
from harness.policy.saved import network_with
from harness.rollout.adapters.kind import kind_of
from harness.spec.draft import Setting
from harness.store import run_folder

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


@dataclasses.dataclass(frozen=True)
class PlayRequest:
    """The flags of `play`, parsed."""

    run: str
    player: int
    scenario: str
    bots: str | None
    weights: str
    fps: int
    seed: int
    settings: Sequence[Setting]


class _QuitError(Exception):
    """The person has closed the window."""


def play(request: PlayRequest) -> None:
    """Play one episode, or until the window is closed, and print each player's return."""
    policy_set, task = _load(request)

    def network_of(owner: PolicySet, policy: str) -> PolicyNetwork:
        saved = (owner.policies or {})[policy]
        return network_with(saved.description, saved.weights)

    batch = Batch(EpisodeJob(task, 0), [policy_set], network_of)
    window = batch.steer = Window(request.player, request.fps)
    steps = batch.play()
    try:
        while True:
            next(steps)
    except StopIteration as end:
        if end.value.fault:
            raise RunError(f"{end.value.fault}.") from None
        window.count_rewards()
    except _QuitError:
        pass
    finally:
        pygame.quit()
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


class Window:
    """Shows a player's view beside the whole world, and turns keys into that player's action."""

    def __init__(self, player: int, fps: int) -> None:
        self._player = player
        self._fps = fps
        self._games: SubstrateGames | None = None
        self._returns = np.zeros(0)
        self._held: list[str] = []
        _open_display()
        self._clock = pygame.time.Clock()
        self._font = pygame.font.Font(None, 24)

    def __call__(self, games: Games, actions: np.ndarray) -> None:
        """Show the game, wait for the step's time, and write the person's action."""
        assert isinstance(games, SubstrateGames)
        keys = keys_for(games.substrate.action_set)
        if self._games is None:
            self._games = games
            self._returns = np.zeros(actions.shape[1])
            print("\n".join(f"  {key:8}{meaning}" for key, (_, meaning) in keys.items()))
            print("  escape  quit", flush=True)
        self.count_rewards()
        self._draw(games)
        self._clock.tick(self._fps)
        pressed = [key for key in self._pressed_keys() if key in keys]
        actions[0, self._player] = keys[pressed[-1]][0] if pressed else 0

    def count_rewards(self) -> None:
        """Add the rewards of the last step to the returns."""
        if self._games is not None:
            self._returns += self._games.rewards[0]

    def scores(self) -> str:
        """Return a line with the step and the returns."""
        steps = int(self._games.steps[0]) if self._games else 0
        returns = [f"{each:g}" for each in self._returns]
        own = returns.pop(self._player) if returns else "0"
        return f"Step {steps}. You: {own}. Others: {', '.join(returns) or 'none'}."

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


def _load(request: PlayRequest) -> tuple[PolicySet, EvalTask]:
    """Return who plays the other slots, and the episode to play."""
    if request.run in SUBSTRATES and not Path(request.run).exists():
        target = targets.uniform(request.run, Path(), request.settings)
    else:
        run = run_folder.open_run(request.run)
        (target,) = targets.from_run(run, request.run, request.weights, request.settings)
    plan = scenarios.with_bots_in(request.bots, target.policy_set.plan)
    if not kind_of(plan.spec.env).has_games:
        raise InputError("Only Melting Pot can be played from the keyboard. Name such a run.")
    (name, scenario), *others = scenarios.choose([request.scenario], plan).items()
    if others:
        raise InputError(f"--scenario matches several. Name one, such as {name}.")
    cast = target.policy_set.cast if target.policy_set.policies else None
    if problem := scenarios.why_skipped(scenario, plan, cast, "--bots"):
        raise InputError(f"{name} cannot be played. {problem}")
    count = len(scenario.roles if scenario else plan.assignment)
    if request.player >= count:
        raise InputError(f"The game has {count} players, so --player must be below {count}.")
    task = EvalTask(name, 1, request.seed, scenario=scenario)
    return dataclasses.replace(target.policy_set, plan=plan), task
