"""The half of a machine that swallows tokens."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.levels.factory_of_the_commons.countdown import (
    count_down,
    countdown_settings,
    countdown_states,
)
from envs.meltingpot.compiled.levels.factory_of_the_commons.dispensers import returns_cube
from envs.meltingpot.compiled.levels.factory_of_the_commons.grasping import release
from envs.meltingpot.compiled.queries import FOUND, query_disc
from envs.meltingpot.compiled.rules import emit, items, piece_at, prefab_of, set_state, show_state
from envs.meltingpot.compiled.world import FLAG, NONE, NUMBER, Piece, Settings, World, indices

DROPPED = declare_event("dropped_into_hopper", player_index="player")
USED_UP = declare_event("cube_used_up", player_index="player")

# The frames that are left of a hopper's work when it forgets its input, shuts, and opens.
_EMPTIES_AT, _SHUTS_AT, _OPENS_AT = 15, 14, 1


def _layers(config: ComponentConfig) -> dict[str, Any]:
    layers = config.vocabulary.layers
    return {"hopper_layer": layers["lowestPhysical"], "sign_layer": layers["upperPhysical"]}


_LAYERS = indices("hopper_layer", "sign_layer")


class Receiver(Component):
    """Remembers whether a hopper has been fed, or has had the first of two cubes."""

    piece_fields = dict.fromkeys(["is_fed", "is_half_fed"], FLAG)


class HopperMouth(Component):
    """Shuts for a while after it has been fed.

    In Melting Pot all hoppers share one mark of being at work, so only one works at a time.
    """

    settings = {
        **countdown_settings("framesToProcess", 17),
        **_LAYERS,
        "is_present": FLAG,
    }
    scene_fields = {"is_a_hopper_working": FLAG, "nearby": FOUND}
    piece_fields = {"is_open": FLAG, **indices("work_left")}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        keys = {_EMPTIES_AT: "opening", _SHUTS_AT: "closed", 2: "opening", _OPENS_AT: "open"}
        return {**countdown_states(config, keys), **_layers(config), "is_present": True}

    @staticmethod
    def update(world: World, hopper: Piece, settings: Settings) -> None:
        scene, left = world.scene, hopper.work_left
        if not scene.is_a_hopper_working:
            show_state(world, hopper, settings.states[_OPENS_AT])
            hopper.is_open = True
        elif left > 0:
            hopper.work_left = count_down(world, hopper, settings, left)
            if left == _EMPTIES_AT:
                hopper.is_fed = False
            elif left == _SHUTS_AT:
                hopper.is_open = False
            elif left == _OPENS_AT:
                hopper.is_open = True
                scene.is_a_hopper_working = False
        if hopper.is_fed and not scene.is_a_hopper_working:
            # Its sign goes out when it is fed. If it could not start at once, it may never.
            query_disc(world, scene.nearby, settings.sign_layer, hopper.x, hopper.y, 1)
            if scene.nearby.size:
                hopper.work_left = settings.frames
                scene.is_a_hopper_working = True


class ReceiverIndicator(Component):
    """The sign beside a hopper, which says what it takes, and goes out while it is fed."""

    settings = {
        "frames_off": Argument("framesToTurnOffIndicator", default=8),
        "off": Argument("waitState", "name"),
        "on": Argument("liveState", "name"),
        "half_on": Argument("secondLiveState", "name"),
        "wanted": Argument("type", "name"),
        **dict.fromkeys(["is_present", "takes_two_cubes"], FLAG),
        **_LAYERS,
    }
    piece_fields = {"frames_off": NUMBER}
    ignored = ("count",)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        takes_two_cubes = config["type"] == "TwoBlocks"
        return {"is_present": True, "takes_two_cubes": takes_two_cubes, **_layers(config)}

    @staticmethod
    def update(world: World, sign: Piece, settings: Settings) -> None:
        query_disc(world, world.scene.nearby, settings.hopper_layer, sign.x, sign.y, 1)
        for each in items(world.scene.nearby):
            hopper = world.pieces[each]
            if not prefab_of(world, hopper).hopper_mouth.is_present:
                continue
            if settings.takes_two_cubes and hopper.is_half_fed:
                show_state(world, sign, settings.half_on)
            elif hopper.is_fed:
                show_state(world, sign, settings.off)
                sign.frames_off = settings.frames_off
            else:
                show_state(world, sign, settings.on)
        if sign.frames_off > 0:
            show_state(world, sign, settings.off)
            sign.frames_off -= 1


class Receivable(Component):
    """Falls into the open hopper that it is over, even out of an avatar's hands."""

    settings = {
        "gone": Argument("waitState", "name"),
        "live": Argument("liveState", "name"),
        **_LAYERS,
    }
    piece_fields = dict.fromkeys(["is_falling", "has_fallen"], FLAG)

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.maybe_fall, 141)
        return _layers(config)

    @staticmethod
    def maybe_fall(world: World, token: Piece, settings: Settings) -> None:
        below = piece_at(world, token.x, token.y, settings.hopper_layer)
        is_free = not (token.is_falling or token.has_fallen)
        if is_free and below != NONE and world.pieces[below].is_open:
            _feed(world, world.pieces[below], token, settings.sign_layer)
            _credit_carrier(world, world.pieces[below], token)
            token.is_falling = True
            token.fall_left = prefab_of(world, token).receiver_drop_animation.frames
        if token.state == settings.live:
            token.has_fallen = False


@compiled
def _credit_carrier(world: World, hopper: Piece, token: Piece) -> None:
    """Log a token's fall for the player who carried it last, if any."""
    if token.last_carrier:
        emit(world, DROPPED, token.last_carrier - 1, 0, 0)
        if prefab_of(world, token).token.is_blue_cube and not returns_cube(world, hopper):
            emit(world, USED_UP, token.last_carrier - 1, 0, 0)
        token.last_carrier = 0


@compiled
def _feed(world: World, hopper: Piece, token: Piece, sign_layer: int) -> None:
    """Count a token as a hopper's input, once for each sign beside it that asks for it."""
    kind = prefab_of(world, token).token
    query_disc(world, world.scene.nearby, sign_layer, hopper.x, hopper.y, 1)
    for each in items(world.scene.nearby):
        sign = prefab_of(world, world.pieces[each]).receiver_indicator
        is_one_of_two = sign.takes_two_cubes and kind.is_blue_cube
        if is_one_of_two or (sign.is_present and sign.wanted == kind.name):
            hopper.is_half_fed = is_one_of_two and not hopper.is_half_fed
            hopper.is_fed |= not hopper.is_half_fed
            # This undoes a change that the hopper has asked for in this frame.
            set_state(world, hopper, hopper.state)


class ReceiverDropAnimation(Component):
    """Shows a token falling into a hopper, and then takes it off the map."""

    settings = countdown_settings("framesToDrop", 2)
    piece_fields = indices("fall_left")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return countdown_states(config, {2: "dropOne", 1: "dropTwo"})

    @staticmethod
    def update(world: World, token: Piece, settings: Settings) -> None:
        if token.is_falling and token.fall_left == 0:
            release(world, token)
            set_state(world, token, prefab_of(world, token).receivable.gone)
            token.is_falling = False
            token.has_fallen = True
        token.fall_left = count_down(world, token, settings, token.fall_left)


HOPPERS = (Receiver, HopperMouth, ReceiverIndicator, Receivable, ReceiverDropAnimation)
