"""How fruit is grown, harvested and eaten, and what hunger and rivers cost."""

from typing import Any

from envs.compiling import compiled
from envs.meltingpot.compiled.component import Argument, Component
from envs.meltingpot.compiled.components.avatar import add_reward
from envs.meltingpot.compiled.components.stamina import spend_stamina
from envs.meltingpot.compiled.config import ComponentConfig
from envs.meltingpot.compiled.rng import uniform
from envs.meltingpot.compiled.rules import (
    is_alive,
    is_pressed,
    items,
    piece_at,
    player_of,
    prefab_of,
    set_state,
    sleep,
    wake,
)
from envs.meltingpot.compiled.world import (
    FLAG,
    INDEX,
    NONE,
    NUMBER,
    Piece,
    Settings,
    World,
    indices,
)

FRUITS = ("apple", "banana")
FRUIT_COUNT = len(FRUITS)
TREE_KINDS = (*FRUITS, "empty")


def _by_fruit(favourite: str, for_that: float, for_the_other: float) -> list[float]:
    return [for_that if fruit == favourite else for_the_other for fruit in FRUITS]


class FruitType(Component):
    """Draws whether a tree grows here, and which fruit it bears."""

    settings = {
        "chances": (NUMBER, len(TREE_KINDS)),
        "ripe": (INDEX, FRUIT_COUNT),
        "unripe": (INDEX, FRUIT_COUNT),
    }
    piece_fields = indices("fruit")

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        return {
            "chances": [config["probabilities"].get(kind, 0) for kind in TREE_KINDS],
            "ripe": [config.name(f"{fruit}TreeHarvestable") for fruit in FRUITS],
            "unripe": [config.name(f"{fruit}TreeUnripe") for fruit in FRUITS],
        }

    @staticmethod
    def post_start(world: World, tree: Piece, settings: Settings) -> None:
        chance = uniform(world.rng)
        low = 0.0
        for kind in items(world.key_order):
            high = low + settings.chances[kind]
            if kind < FRUIT_COUNT and low < chance < high:
                tree.fruit = kind
                set_state(world, tree, settings.ripe[kind])
            low = high


class Harvestable(Component):
    """Gives its fruit by chance to the avatar that stands on it, and then ripens again."""

    settings = {"regrowth_time": Argument("regrowthTime")}
    piece_fields = {"is_unripe": FLAG, "frames_to_ripen": NUMBER, **indices("harvester")}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.add_updater(cls.maybe_yield, 2)

    @staticmethod
    def start(world: World, tree: Piece, settings: Settings) -> None:
        tree.harvester = NONE

    @staticmethod
    def update(world: World, tree: Piece, settings: Settings) -> None:
        if tree.is_unripe:
            tree.frames_to_ripen -= 1
            if tree.frames_to_ripen < 1:
                tree.is_unripe = False
                set_state(world, tree, prefab_of(world, tree).fruit_type.ripe[tree.fruit])
        else:
            sleep(world, tree)

    @staticmethod
    def on_enter(world: World, tree: Piece, settings: Settings, avatar: Piece) -> None:
        if not tree.is_unripe:
            tree.harvester = avatar.id

    @staticmethod
    def on_leave(world: World, tree: Piece, settings: Settings, avatar: Piece) -> None:
        tree.harvester = NONE

    @staticmethod
    def maybe_yield(world: World, tree: Piece, settings: Settings) -> None:
        if tree.harvester == NONE:
            return
        avatar = world.pieces[tree.harvester]
        skill = prefab_of(world, avatar).specialization
        if uniform(world.rng) < skill.chances[tree.fruit]:
            player_of(world, avatar).fruit[tree.fruit] += skill.amounts[tree.fruit]
            tree.harvester = NONE
            tree.is_unripe = True
            tree.frames_to_ripen = settings.regrowth_time
            wake(world, tree)
            set_state(world, tree, prefab_of(world, tree).fruit_type.unripe[tree.fruit])


class Specialization(Component):
    """Says how likely an avatar is to harvest each fruit in a frame, and how many it then gets."""

    settings = {"chances": (NUMBER, FRUIT_COUNT), "amounts": ("int64", FRUIT_COUNT)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        def by_fruit(what: str) -> list[float]:
            strong, weak = config.get(f"strong{what}", 1), config.get(f"weak{what}", 1)
            return _by_fruit(config["specialty"], strong, weak)

        return {"chances": by_fruit("Probability"), "amounts": by_fruit("Amount")}


class PreventStaminaRecoveryHere(Component):
    """Keeps the avatar that stands on it from recovering stamina."""

    @staticmethod
    def on_enter(world: World, tree: Piece, settings: Settings, avatar: Piece) -> None:
        player_of(world, avatar).cannot_recover = True

    @staticmethod
    def on_leave(world: World, tree: Piece, settings: Settings, avatar: Piece) -> None:
        player_of(world, avatar).cannot_recover = False


class TraversalCost(Component):
    """Costs the avatar that stands on it reward and stamina, in every frame."""

    settings = {
        "penalty": Argument("penaltyAmount", default=0),
        "stamina": NUMBER,
        **indices("layer"),
    }

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.add_updater(cls.charge, 3, is_unordered=True)
        config.require("avatarLayer", "upperPhysical")
        stamina = config.get("staminaPenaltyAmount", 0) * config.get("alsoReduceStamina", False)
        return {"stamina": stamina, "layer": config.vocabulary.layers["upperPhysical"]}

    @staticmethod
    def charge(world: World, river: Piece, settings: Settings) -> None:
        wader = piece_at(world, river.x, river.y, settings.layer)
        if wader != NONE and world.pieces[wader].player != NONE:
            add_reward(world, world.pieces[wader], -settings.penalty)
            spend_stamina(player_of(world, world.pieces[wader]), settings.stamina)


class Inventory(Component):
    """Holds any number of each fruit."""

    player_fields = {"fruit": ("int64", FRUIT_COUNT)}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("itemTypes", list(FRUITS))


class Taste(Component):
    """Says what each fruit pays an avatar that eats it."""

    settings = {"rewards": (NUMBER, FRUIT_COUNT)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        rewards = config["mostTastyReward"], config["defaultReward"]
        return {"rewards": _by_fruit(config["mostTastyFruit"], *rewards)}


class Eating(Component):
    """Lets an avatar eat a fruit that it holds, which stills its hunger."""

    settings = {"controls": (INDEX, FRUIT_COUNT)}

    @classmethod
    def register(cls, config: ComponentConfig) -> dict[str, Any]:
        config.require("edibleKinds", list(FRUITS))
        config.add_updater(cls.eat, 200, is_unordered=True)
        return {"controls": [config.control(f"eat_{fruit}") for fruit in FRUITS]}

    @staticmethod
    def eat(world: World, avatar: Piece, settings: Settings) -> None:
        player, prefab = player_of(world, avatar), prefab_of(world, avatar)
        for fruit in range(FRUIT_COUNT):
            if is_pressed(world, avatar, settings.controls[fruit]) and player.fruit[fruit]:
                player.fruit[fruit] -= 1
                player.frames_to_hunger = prefab.periodic_need.delay
                add_reward(world, avatar, prefab.taste.rewards[fruit])


class PeriodicNeed(Component):
    """Makes an avatar hungry some frames after its last meal, and then pays in every frame."""

    settings = {"delay": Argument("delay"), "reward": Argument("reward")}
    player_fields = {"frames_to_hunger": NUMBER, "hunger": NUMBER}

    @staticmethod
    def start(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).frames_to_hunger = settings.delay

    @staticmethod
    def update(world: World, avatar: Piece, settings: Settings) -> None:
        player = player_of(world, avatar)
        player.frames_to_hunger -= 1
        if player.frames_to_hunger <= 0:
            add_reward(world, avatar, settings.reward)

    @staticmethod
    def observe(world: World, avatar: Piece, settings: Settings) -> None:
        player_of(world, avatar).hunger = _hunger(world, avatar)


@compiled
def _hunger(world: World, avatar: Piece) -> float:
    """Return 0 after a meal and 1 when hunger sets in. It goes on rising after that."""
    delay = prefab_of(world, avatar).periodic_need.delay
    return (1 - player_of(world, avatar).frames_to_hunger / delay) * is_alive(world, avatar)


class HungerObserver(Component):
    """Shows a player its hunger."""

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("needComponent", "PeriodicNeed")
        config.prefab.observations["HUNGER"] = "hunger"


class StaminaModulatedByNeed(Component):
    """Takes stamina from a hungry avatar in every frame."""

    settings = {"loss": Argument("lossPerStepBeyondThreshold", default=1)}

    @classmethod
    def register(cls, config: ComponentConfig) -> None:
        config.require("needComponent", "PeriodicNeed")
        config.add_updater(cls.weaken, 5, is_unordered=True)

    @staticmethod
    def weaken(world: World, avatar: Piece, settings: Settings) -> None:
        if _hunger(world, avatar) >= 1:
            spend_stamina(player_of(world, avatar), settings.loss)


FARMING = (
    *(FruitType, Harvestable, Specialization, PreventStaminaRecoveryHere, TraversalCost),
    *(Inventory, Taste, Eating, PeriodicNeed, HungerObserver, StaminaModulatedByNeed),
)
