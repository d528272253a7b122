"""The `play` command, on SDL's driver that draws in memory."""

import pytest

from envs.meltingpot import SUBSTRATES
from envs.meltingpot.substrate import Substrate
from harness.evaluation import keyboard
from harness.evaluation.keyboard import pygame
from tests.support.stored_runs import STORED

# Whichever way the player faces, a step forward reaches an apple.
ORCHARD = "env.map=[WWWWW, WWAWW, WAQAW, WWAWW, WWWWW]"
ALONE = ["commons_harvest__open", "--set=env.players=1", "--set", ORCHARD, "--fps", 1000]
BARREN = "env.components.DensityRegrow.regrowthProbabilities=[0, 0, 0, 0]"


@pytest.fixture
def press(monkeypatch):
    """Return a function that has keys go down before some steps, given as {step: key}."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    draw = keyboard.Window._draw

    def press(keys):
        def draw_and_press(window, games):
            draw(window, games)
            if key := keys.get(int(games.steps[0])):
                pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
                pygame.event.post(pygame.event.Event(pygame.KEYUP, key=key))

        monkeypatch.setattr(keyboard.Window, "_draw", draw_and_press)

    return press


@pytest.mark.parametrize(("keys", "apples"), [({}, 0), ({2: pygame.K_w}, 1)])
def test_a_key_moves_the_player(cli, press, keys, apples):
    press(keys)
    status, out, err = cli("play", *ALONE, "--set=env.max_length=6", "--set", BARREN)
    assert status == 0, err
    assert out.splitlines()[-1] == f"Step 6. You: {apples}. Others: none."


def test_escape_ends_a_game_beside_a_trained_policy(cli, press):
    press({5: pygame.K_ESCAPE})
    status, out, err = cli("play", STORED / "format-1-coins", "--fps", 1000, "--player", 1)
    assert status == 0, err
    assert out.splitlines()[-1].startswith("Step 5.")


def test_without_a_display_it_says_so(cli, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")  # Also on a desktop.
    status, _, err = cli("play", *ALONE)
    assert status == 2
    assert "There is no display" in err


def test_every_action_of_every_substrate_has_a_key():
    for name in SUBSTRATES:
        actions = Substrate(name).action_set
        reached = {index for index, _ in keyboard.keys_for(actions).values()}
        assert reached == set(range(1, len(actions))), name
