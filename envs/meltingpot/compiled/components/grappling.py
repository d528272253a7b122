"""Holding another avatar in its place, and shoving or pulling it."""

from typing import Any

from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import freeze
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.rules import fire, is_pressed, move, player_of, set_state
from envs.meltingpot.compiled.world import NONE, Piece, Settings, World, indices

_REACH = 2
_FRAMES_HELD = 2


class Grappling(Component):
    """Fires a beam that holds an avatar, and others that move one which is held."""

    settings = {
        "free": Argument("liveState", "name"),
        "grappled": Argument("grappledState", "name"),
        "grappling": Argument("grapplingState", "name"),
        **indices("hold_control", "shove_control", "hold_hit", "shove_hit", "pull_hit"),
    }
    # `holder` is the piece that holds this avatar in this frame.
    player_fields = indices("holder", "frames_held")
    reports = {"readyToShoot": "ready_to_shoot"}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.hold, 140)
        config.add_updater(cls.shove, 135)
        look = sprites.from_text(config["shape"][:4], config["palette"], rotates=False)
        unseen = "shoveBeamLayer", "ShoveBeam", sprites.INVISIBLE
        # With a touch for each kind of beam, this covers both that it can fire in one frame.
        config.prefab.reaches.append((_REACH, 0))
        return {
            "hold_control": config.control("hold"),
            "shove_control": config.control("shove"),
            "hold_hit": config.add_beam("hold", "holdBeamLayer", "holdBeam", look, is_touch=True),
            "shove_hit": config.add_beam("shove", *unseen, is_touch=True),
            "pull_hit": config.add_beam("pull", *unseen, is_touch=True),
        }

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        if player.frames_held == 1:
            set_state(world, avatar, settings.free)
        player.frames_held = max(player.frames_held - 1, 0)
        if avatar.state == settings.grappling:
            set_state(world, avatar, settings.free)

    @staticmethod
    def hold(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.holder = NONE
        if is_pressed(world, avatar, settings.hold_control) and not player.frames_held:
            fire(world, avatar, settings.hold_hit, _REACH, 0)
            set_state(world, avatar, settings.grappling)

    @staticmethod
    def shove(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        way = player.controls[settings.shove_control]
        if abs(way) == 1 and not player.frames_held:
            fire(world, avatar, settings.shove_hit if way == 1 else settings.pull_hit, _REACH, 0)
            set_state(world, avatar, settings.grappling)

    @staticmethod
    def on_hit(world: World, avatar: Piece, settings: Settings, hitter: Piece, hit: int) -> bool:
        player = player_of(world, avatar)
        if hit == settings.hold_hit:
            player.holder = hitter.id
            player.frames_held = _FRAMES_HELD
            freeze(player, float(_FRAMES_HELD))
            freeze(player_of(world, hitter), float(_FRAMES_HELD))
            set_state(world, avatar, settings.grappled)
            return True
        if player.holder == NONE or (hit != settings.shove_hit and hit != settings.pull_hit):
            return False
        # It goes the way that its holder faces, whoever shoves. All of a frame's turns are over.
        way = world.pieces[player.holder].orientation + 2 * (hit == settings.pull_hit)
        move(world, avatar, (way - avatar.orientation) % 4)
        return True

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.ready_to_shoot = player.frames_held == 0
