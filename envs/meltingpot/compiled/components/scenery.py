"""Looks, walls, animations, food and the end of an episode."""

from collections.abc import Iterable, Mapping
from typing import Any

from envs.meltingpot.compiled import sprites
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import (
    add_reward,
)
from envs.meltingpot.compiled.config import ComponentConfig, NotCompilableError
from envs.meltingpot.compiled.event_log import declare_event
from envs.meltingpot.compiled.rng import below, uniform
from envs.meltingpot.compiled.rules import (
    emit,
    end_episode,
    set_state,
    state_of,
    state_row,
)
from envs.meltingpot.compiled.world import (
    Piece,
    Settings,
    World,
    indices,
)

EDIBLE_CONSUMED = declare_event("edible_consumed", player_index="player")


class Appearance(Component):
    """Draws an object's sprites."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        _draw(config, "spriteNames", "spriteRGBColors", "spriteShapes", "palettes", "noRotates")


class AdditionalSprites(Component):
    """Draws sprites that only some viewers see, such as a player's view of itself."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        keys = ("SpriteNames", "SpriteRGBColors", "SpriteShapes", "Palettes", "NoRotates")
        _draw(config, *(f"custom{key}" for key in keys))


def _draw(config: ComponentConfig, *keys: str) -> None:
    names, colours, shapes, palettes, fixed = (config.get(key, ()) for key in keys)
    mode = config.get("renderMode", "colored_square")
    for index, name in enumerate(names):
        if mode == "colored_square":
            config.prefab.sprites[name] = sprites.filled(colours[index])
        elif mode == "ascii_shape":
            # Past the end of a list that the config has given, Lua finds a value that is true.
            rotates = not fixed or (index < len(fixed) and not fixed[index])
            config.prefab.sprites[name] = sprites.from_text(shapes[index], palettes[index], rotates)


class BeamBlocker(Component):
    """Stops one kind of beam."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.prefab.blocks |= 1 << config.vocabulary.hits[config["beamType"]]


class StochasticIntervalEpisodeEnding(Component):
    """After a least number of frames, ends the episode by chance at regular intervals."""

    settings = {
        "interval": Argument("intervalLength"),
        "probability": Argument("probabilityTerminationPerInterval"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.maybe_end, start_frame=config["minimumFramesPerEpisode"])

    @staticmethod
    def maybe_end(world: World, scene: Piece, settings: Settings) -> None:
        if (world.steps + 1) % settings.interval == 0 and uniform(world.rng) < settings.probability:
            end_episode(world)


class Animation(Component):
    """Steps an object through a list of states."""

    settings = {
        "starts_anywhere": Argument("randomStartFrame", "flag", False),
        **indices("first", "length"),
    }
    state_fields = indices("next_state")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        states = list(config["states"])
        if len(set(states)) < len(states):
            raise NotCompilableError("one of its animations shows a state twice")
        following = [*states[1:], states[0]] if config["loop"] else states[1:]
        for state, next_state in zip(states, following, strict=False):
            config.prefab.states[state]["next_state"] = config.name(next_state)
            config.add_updater(
                cls.advance,
                state=state,
                group=config.get("group", None),
                start_frame=config["gameFramesPerAnimationFrame"],
                # Changes of state that keep their layer and groups do not affect each other.
                is_unordered=_differ_only_in_sprites(config.prefab.states.values()),
            )
        return {"first": config.name(states[0]), "length": len(states)}

    @staticmethod
    def post_start(world: World, piece: Piece, settings: Settings) -> None:
        if settings.starts_anywhere:
            state = settings.first
            for _ in range(below(world.rng, settings.length)):
                state = world.level.states[state_row(world, piece, state)].next_state
            set_state(world, piece, state)

    @staticmethod
    def advance(world: World, piece: Piece, settings: Settings) -> None:
        set_state(world, piece, state_of(world, piece).next_state)


def _differ_only_in_sprites(states: Iterable[Mapping[str, Any]]) -> bool:
    return len({(state.get("layer"), *state.get("groups", ())) for state in states}) == 1


class FixedRateRegrow(Component):
    """Brings an object back by chance. Some levels have a component of their own by this name."""

    settings = {"live": Argument("liveState", "name")}
    takes_any_name = True

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.regrow, state=config["waitState"], probability=config["regrowRate"])

    @staticmethod
    def regrow(world: World, piece: Piece, settings: Settings) -> None:
        set_state(world, piece, settings.live)


class Edible(Component):
    """Rewards the avatar that steps on it, and vanishes."""

    settings = {
        "live": Argument("liveState", "name"),
        "eaten": Argument("waitState", "name"),
        "reward": Argument("rewardForEating"),
    }

    @staticmethod
    def on_enter(world: World, food: Piece, settings: Settings, avatar: Piece) -> None:
        if food.state == settings.live:
            add_reward(world, avatar, settings.reward)
            emit(world, EDIBLE_CONSUMED, avatar.player, 0, 0)
            set_state(world, food, settings.eaten)
