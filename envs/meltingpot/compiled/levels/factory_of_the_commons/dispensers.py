"""The half of a machine that hands out tokens, which it takes from those that are off the map."""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError, check_limit
from envs.meltingpot.compiled.levels.factory_of_the_commons.countdown import (
    count_down,
    countdown_settings,
    countdown_states,
)
from envs.meltingpot.compiled.queries import query_disc
from envs.meltingpot.compiled.rules import append, face, items, prefab_of, set_state, teleport
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    MAX_GROUP_SIZE,
    NONE,
    Piece,
    Settings,
    World,
    indices,
    list_of,
)

_ONE_APPLE, _TWO_APPLES, _CUBE_AND_APPLE = range(3)
_OUTPUTS = [("Apple", "NoneNeeded"), ("Apple", "Apple"), ("Apple", "BlueCube")]
# How far a dispenser looks for hoppers and for its animation, and where its tokens land.
_RADIUS = 2
_NEAR, _FAR = 2, 3
_SOUTH = 2
_BELT_STATES = 3


class Token(Component):
    """Says what kind of thing a machine takes it for."""

    settings = {
        "name": Argument("type", "name"),
        **dict.fromkeys(["is_apple", "is_blue_cube"], FLAG),
    }
    scene_fields = {"tokens": list_of(INDEX, MAX_GROUP_SIZE)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"is_apple": config["type"] == "Apple", "is_blue_cube": config["type"] == "BlueCube"}

    @classmethod
    def check_placed(cls, placed: Sequence[Mapping[str, Any]], players: int) -> None:
        check_limit(len(placed), MAX_GROUP_SIZE, "apples and cubes")

    @staticmethod
    def start(world: World, token: Piece, settings: Settings) -> None:
        append(world.scene.tokens, token.id)


class DispenserIndicator(Component):
    """Sends out its tokens in every frame in which a hopper nearby is fed.

    They take some frames to appear, so that each further frame only starts the same ones again.
    """

    settings = indices("output", "spare", "hopper_layer", "animation_layer")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        if (output := (config["objectOne"], config["objectTwo"])) not in _OUTPUTS:
            raise NotCompilableError(f"one of its machines makes {' and '.join(output)}")
        config.add_updater(cls.dispense, 200)
        return {
            "output": _OUTPUTS.index(output),
            "spare": config.name("waitState"),
            "hopper_layer": config.vocabulary.layers["lowestPhysical"],
            "animation_layer": config.vocabulary.layers["overlay"],
        }

    @staticmethod
    def dispense(world: World, sign: Piece, settings: Settings) -> None:
        nearby = world.scene.nearby
        query_disc(world, nearby, settings.hopper_layer, sign.x, sign.y, _RADIUS)
        fed = 0
        for each in items(nearby):
            fed += world.pieces[each].is_fed
        for _ in range(fed):
            _send_tokens(world, sign, settings)
            query_disc(world, nearby, settings.animation_layer, sign.x, sign.y, _RADIUS)
            for each in items(nearby):
                belt, prefab = world.pieces[each], prefab_of(world, world.pieces[each])
                belt.single_left = prefab.object_dispensing_animation.frames
                belt.double_left = prefab.double_object_dispensing_animation.frames


@compiled
def returns_cube(world: World, hopper: Piece) -> bool:
    """Return whether a dispenser that serves a hopper hands out a cube."""
    count = 0
    for index in range(world.piece_count):
        sign = world.pieces[index]
        is_near = (sign.x - hopper.x) ** 2 + (sign.y - hopper.y) ** 2 <= _RADIUS**2
        count += is_near and prefab_of(world, sign).dispenser_indicator.output == _CUBE_AND_APPLE
    return count > 0


@compiled
def _send_tokens(world: World, sign: Piece, settings: Settings) -> None:
    """Send the last spare apple, the first two, or the first spare cube and the apple before it."""
    earlier = apple = cube = NONE
    for each in items(world.scene.tokens):
        token = world.pieces[each]
        if token.state != settings.spare:
            continue
        if prefab_of(world, token).token.is_apple:
            earlier, apple = apple, each
            if settings.output == _TWO_APPLES and earlier != NONE:
                break
        elif settings.output == _CUBE_AND_APPLE and prefab_of(world, token).token.is_blue_cube:
            cube = each
            break
    if settings.output == _ONE_APPLE:
        _send(world, sign, apple, _NEAR, False)
    else:
        has_cube = settings.output == _CUBE_AND_APPLE
        _send(world, sign, cube if has_cube else earlier, _NEAR, False)
        _send(world, sign, apple, _FAR, has_cube)


@compiled
def _send(world: World, sign: Piece, piece: int, distance: int, comes_later: bool) -> None:
    if piece == NONE:
        raise RuntimeError("A machine has no spare token to hand out, which ends Lua's game too.")
    token, prefab = world.pieces[piece], prefab_of(world, world.pieces[piece])
    if comes_later:
        token.late_jump_left = prefab.second_object_jump_animation.frames
        set_state(world, token, prefab.second_object_jump_animation.hidden)
    else:
        token.jump_left = prefab.object_jump_animation.frames
        set_state(world, token, prefab.object_jump_animation.hidden)
    teleport(world, token, sign.x, sign.y + distance)
    face(world, token, _SOUTH)


_HIDDEN = {"hidden": Argument("waitState", "name")}
_JUMP = {2: "jump", 1: "drop"}


class ObjectJumpAnimation(Component):
    """Lets a token that a machine has sent appear, and land."""

    settings = {**countdown_settings("framesToJump", 8), **_HIDDEN}
    piece_fields = indices("jump_left")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return countdown_states(config, _JUMP)

    @staticmethod
    def update(world: World, token: Piece, settings: Settings) -> None:
        token.jump_left = count_down(world, token, settings, token.jump_left)


class SecondObjectJumpAnimation(Component):
    """Does the same later, for an apple that follows a cube."""

    settings = {**countdown_settings("framesToJump", 11), **_HIDDEN}
    piece_fields = indices("late_jump_left")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return countdown_states(config, _JUMP)

    @staticmethod
    def update(world: World, token: Piece, settings: Settings) -> None:
        token.late_jump_left = count_down(world, token, settings, token.late_jump_left)


class ObjectDispensingAnimation(Component):
    """Shows a token riding along a belt."""

    settings = countdown_settings("framesToJump", 6)
    piece_fields = indices("single_left")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        keys = {3: "frameOne", 2: "frameTwo", 1: "frameThree", 0: "waitState"}
        return countdown_states(config, keys)

    @staticmethod
    def update(world: World, belt: Piece, settings: Settings) -> None:
        belt.single_left = count_down(world, belt, settings, belt.single_left)


class DoubleObjectDispensingAnimation(Component):
    """Shows two tokens riding along a belt, one after the other."""

    settings = countdown_settings("framesToJump", 9)
    piece_fields = indices("double_left")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        first = {7: "frameOne", 6: "frameTwo", 5: "frameThree"}
        second = {3: "frameFour", 2: "frameFive", 1: "frameSix", 0: "waitState"}
        return countdown_states(config, first | second)

    @staticmethod
    def update(world: World, belt: Piece, settings: Settings) -> None:
        belt.double_left = count_down(world, belt, settings, belt.double_left)


class ConveyerBeltOnAnimation(Component):
    """Keeps a belt running, with a new state in every other step."""

    settings = {"states": (INDEX, _BELT_STATES)}
    ignored = ("framesToDispenseObject", "waitState")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {"states": [config.name(config[f"state{n}"]) for n in ("One", "Two", "Three")]}

    @staticmethod
    def update(world: World, belt: Piece, settings: Settings) -> None:
        if world.steps % 2 == 0:
            set_state(world, belt, settings.states[(world.steps // 2 - 1) % _BELT_STATES])


DISPENSERS = (
    *(Token, DispenserIndicator, ObjectJumpAnimation, SecondObjectJumpAnimation),
    *(ObjectDispensingAnimation, DoubleObjectDispensingAnimation, ConveyerBeltOnAnimation),
)
