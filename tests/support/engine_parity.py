"""Plays whole episodes on the compiled engine and on the Lua engine, and compares every frame."""

import zlib
from dataclasses import dataclass, field

import numpy as np

import harness
from envs.meltingpot import scenarios
from envs.meltingpot.bots.catalogue import all_bots, are_present
from envs.meltingpot.bots.players import BotPlayers
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.lua_engine import LuaGames
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant

ONE = slice(1)
STYLES = ("random", "persistent", "trained")

# Three lanes so narrow that any play soon fills the boats, and rows them over a short river.
LANES = "\n".join(
    3 * row
    for row in (
        *("SRRS", "S  S", "S%%S", "~gg~", "~AA~", "~/\\~"),
        *("p;:q", "SLJS", "S--S", "S__S", "SOOS"),
    )
)
# The boats start at their goal, so whoever takes a left seat lands at once, beside an empty one.
# Apples that regrow by chance then show any draw too many.
EMPTY_SEATS = {
    "map": LANES.replace("SOOS", "RORO"),
    "RaceManager": {"raceInitialDirection": "S", "raceStartTime": 12, "raceDuration": 400},
}
REACTIONS = {
    name: {"reactants": reactants, "products": products, "fixedSwapOrder": True, "priority": rank}
    for name, reactants, products, rank in [
        ("Holding", ["distractor"], ["distractor"], 2),
        ("MetabolizeXY", ["ax", "empty", "ax"], ["bx", "ax", "cx"], 1),
        ("Join", ["bx", "cx"], ["ax", "empty"], 1),
        ("Split", ["bx", "ay"], ["distractor", "ax"], 2),
        ("Decay", ["cx"], ["ay"], 3),
    ]
}
RED, GREEN = "fullInternalityZeroExternality", "halfInternalityHalfExternality"
BLUE, ORANGE = "zeroInternalityFullExternality", "negativeInternalityNegativeExternality"
SMALL_SHIP = "**@=*@*\n*=@*@=*\n**@*=@*\n-------\nVVVVVVV\nVVDDDDD\nDDDDDDD"
QUICK_ROUNDS = {"type": "deliberation", "votingPhaseCooldown": 6, "votingFrameFrequency": 30}
QUICK_ROUNDS |= {"taggingTriggerVoting": True}
TIRELESS = {"name": "prey", "greenFreezeTime": 0, "yellowFreezeTime": 1, "redFreezeTime": 2}
TIRELESS |= {"decrementRate": 0.125}
SMALL_FACTORY = """
_____________
!           |
!zls ClD lt |
!COjC,O#CO#C|
! Cz CCz Cz |
!C xC  xC x |
_____________
"""

# Other arguments for components, or another map. They reach rules that DeepMind's configs do not.
VARIANTS = {
    "clean_up": [
        {"Taste": {"role": "cleaner", "rewardAmount": 0.5}, "Zapper": {"cooldownTime": -1}},
        {
            "Taste": {"role": "consumer", "rewardAmount": 3},
            "Animation": {"loop": False, "randomStartFrame": False},
            "AppleGrow": {"thresholdDepletion": 0.9, "maxAppleGrowthRate": 0.2},
            "Zapper": {"penaltyForBeingZapped": -2, "rewardForZapping": 0.25, "beamRadius": 2},
            "Avatar": {"speed": 0.7, "randomizeInitialOrientation": False},
        },
    ],
    "coins": [
        {
            "Coin": {"terminateEpisode": True, "coinsToTerminateEpisode": 12},
            "Role": {"multiplyRewardOtherForMismatch": 0.5, "multiplyRewardSelfForMatch": 2},
            "ChoiceCoinRegrow": {"regrowRate": 0.005},
        }
    ],
    "commons_harvest__open": [
        {"players": 3, "map": "WWWWWWWW\nWPAAA QW\nWPAAA QW\nWP A  PW\nWWWWWWWW"},
        {"disabled_actions": ["fireZap", "turn"]},
    ],
    "commons_harvest__partnership": [
        {
            "Role": {"role": "putative_cooperator"},
            "DensityRegrow": {
                "canRegrowIfOccupied": False,
                "regrowthProbabilities": [0.01, 0.05, 0.1],
            },
            "Zapper": {"framesTillRespawn": 3},
        }
    ],
    "coop_mining": [
        {
            "FixedRateRegrow": {"liveRates": [0.002, 0.008]},
            "MineBeam": {"agentRole": "golddigger", "beamRadius": 1, "cooldownTime": 2},
        }
    ],
    "gift_refinements": [
        {
            "FixedRateRegrow": {"regrowRate": 0.02},
            "Pickable": {"rewardForPicking": 0.5},
            "Inventory": {"consumptionCooldown": 200, "capacityPerType": 6},
            "GiftBeam": {"agentRole": "gifter", "beamRadius": 2},
        }
    ],
    "paintball__capture_the_flag": [
        {
            "Taste": {
                "rewardForZapping": 0.1,
                "extraRewardForZappingFlagCarrier": 0.2,
                "rewardForReturningFlag": 0.4,
                "rewardForPickingUpOpposingFlag": 0.8,
            },
            "ZappedByColor": {"framesTillRespawn": 5, "penaltyForBeingZapped": -1.6},
            "ColorZapper": {"cooldownTime": 30, "secondaryBeamCooldownTime": 30},
            "Destroyable": {"initialHealth": 1},
            "map": "\nWWWWWWWWW\nWPPP,,QQW\nWP,F,G,QW\nW,,,I,,QW\nWWWWWWWWW\n",
        }
    ],
    "paintball__king_of_the_hill": [
        {
            "Taste": {"mode": mode, "rewardAmount": 0.25, "minFramesBetweenHillRewards": 3} | more,
            "ZappedByColor": {"framesTillRespawn": 5},
            "map": "\nWWWWWWWWW\nWPPGGGQQW\nWPPGGGQQW\nW,D,I,H,W\nWWWWWWWWW\n",
        }
        for mode, more in [
            ("control_hill", {}),
            ("paint_hill", {}),
            ("zap_while_in_control", {"zeroMainReward": True}),
        ]
    ],
    "territory__rooms": [
        {"Taste": {"role": "rewarded_per_claim", "firstClaimRewardMultiplier": 3}},
        {
            "Taste": {"role": "rewarded_per_claim_only"},
            "Zapper": {"framesTillRespawn": 20, "beamLength": 4},
            "Resource": {"initialHealth": 3},
            "ResourceClaimer": {"beamWait": 2, "beamRadius": 1},
            "GraduatedSanctionsMarking": {
                "hitLogic": [
                    {"levelIncrement": 1, "sourceReward": 1, "targetReward": -1},
                    {"levelIncrement": -1, "sourceReward": 2, "targetReward": -3, "remove": True},
                ]
            },
        },
    ],
    "allelopathic_harvest__open": [
        {
            "Regrowth": {"linearGrowth": False, "baseRate": 1e-4},
            "ColorZapper": {"stochasticallyCryptic": False, "crypticConsumptionThreshold": 2},
            "Coloring": {"anyUnripeColoringColorsAvatar": True},
        },
        {
            "Edible": {"eatingSetsColorToNewborn": False},
            "GraduatedSanctionsMarking": {
                "hitLogic": [
                    {"levelIncrement": 1, "sourceReward": 0, "targetReward": 0, "freeze": 0},
                    {"levelIncrement": -1, "sourceReward": 0, "targetReward": 0, "freeze": 2},
                ]
            },
        },
    ],
    "collaborative_cooking__cramped": [
        {
            "Receiver": {"globalReward": False},
            "CookingPot": {"reward": 0.5, "cookingTime": 4},
            "LoadingBarVisualiser": {"totalTime": 5},
        }
    ],
    "boat_race__eight_races": [
        {
            "map": LANES,
            "RaceManager": {"raceStartTime": 12, "semaphoreTimer": 2, "raceDuration": 250},
            "BoatManager": {"flailEffectiveness": 0.3},
            "Rowing": {"cooldownTime": 1, "playerRole": "row"},
        },
        {
            "map": LANES.replace("_", " ").replace("R", "_"),
            "RaceManager": {"raceInitialDirection": "S", "raceDuration": 200},
        },
        {
            "map": LANES.replace("-", "_").replace("%", " "),
            "RaceManager": {"raceStartTime": 50, "raceDuration": 120},
            "EpisodeManager": {"earlyExitOnAny": True, "checkInterval": 70},
            "BoatManager": {"flailEffectiveness": 0.9, "mismatchStrokePenalty": -0.25},
            "Rowing": {"cooldownTime": 0, "playerRole": "other"},
        },
        EMPTY_SEATS,
    ],
    "chemistry__two_metabolic_cycles_with_distractors": [
        {
            # So many are reactive that choosing among them takes the other kind of binomial draw.
            "map": "\n".join(["abc123abc123~h", "12~3abchx1a2b3"] * 4),
            "Cell": {
                "radius": 2,
                "stateSpecificQueryConfig": {
                    "ax": {"radius": 3, "queryType": "diamond"},
                    "by": {"radius": 5, "queryType": "disc"},
                },
            },
            "Reactant": {"priorityMode": False},
        },
        {
            "map": "aa~b1~\n~x~ac~\na~a1~b\n~~c~aa",
            "ReactionAlgebra": {"reactions": REACTIONS},
            "Cell": {"interactionLayers": ["overlay", "lowerPhysical"]},
            "AvatarVesicle": {"initialState": "ax"},
            "IOBeam": {"cooldownTime": 0},
        },
        {
            "map": "ab~h12\nc~x~3h\n~hh~~~",
            "players": 3,
            "ReactionAlgebra": {"reactions": REACTIONS},
            "Reactant": {"shuffleReactionCheckOrder": False, "priorityMode": False},
            "IOBeam": {"cooldownTime": -1},
        },
    ],
    "daycare": [
        {
            "map": "/_____+\n!~~P~~|\n!~PPP~|\n!~~P~~|\n(-----)",
            "roles": ("parent", "child", "child", "parent", "child"),
            "TreeType": {
                "probabilities": dict.fromkeys(
                    ["empty", "appleTree", "bananaTree", "appleShrub", "bananaShrub"], 1
                )
            },
            "FruitType": {"framesTillAppleRespawn": 3},
            "Hunger": {"framesTillHungry": 40},
            "AvatarRespawn": {"framesTillRespawn": 30},
            "PlayerGrasp": {
                "attentiveParentPseudoreward": 0.5,
                "droppingParentPseudoreward": 0.25,
                "tryingChildPseudoreward": 0.125,
                "tryingChildBananaPseudoreward": 2,
            },
        },
    ],
    "externality_mushrooms__dense": [
        {
            # So many are red that destroying a share of them takes the other kind of binomial draw.
            "map": "\n".join(["RRRRRRRRRRRRRRRR"] * 4 + ["O  O G O B O  O "] * 2),
            "Destroyable": {"initialHealth": 3},
            "Perishable": {"delayPerState": {GREEN: 30, BLUE: 20}},
        },
        {
            "map": "_______\nRRO  GB\nOO   RR",
            "MushroomRegrowth": {
                "minPotentialMushrooms": -3,
                "mushroomsToProbabilities": {
                    RED: {RED: 0.9, ORANGE: 0.5, BLUE: 0.2},
                    BLUE: {GREEN: 0.1, RED: 1},
                    ORANGE: {RED: 1, ORANGE: 1},
                },
            },
            "MushroomEating": {
                "liveStates": [RED, BLUE, ORANGE],
                "destroyOnEating": {BLUE: {"typeToDestroy": GREEN, "percentToDestroy": 1}},
            },
        },
        {"MushroomRegrowth": {"minPotentialMushrooms": 225}, "players": 1},
    ],
    "hidden_agenda": [
        {
            "map": SMALL_SHIP,
            "Progress": {"goal": 12, "step_reward": -0.125},
            "Collectable": {"regrowRate": 0.05, "rewardForCollecting_crewmate": 0.25},
            "Deposit": {"crewmateReward": 0.5, "impostorReward": -2},
            "Inventory": {"max_gems": 2},
            "Tagger": {"cooldownTime": -1},
        },
        {
            "map": SMALL_SHIP,
            "roles": ("impostor", "crewmate", "crewmate", "impostor", "crewmate"),
            "Progress": {
                "incorrect_vote_reward": -0.5,
                "correct_vote_reward": 0.25,
                "voting_params": QUICK_ROUNDS | {"taggingTriggerVoting": False},
            },
            "Tagger": {"cooldownTime": 150},
            "Collectable": {"liveState": "gemWait"},
        },
        {
            "roles": ("crewmate", "impostor", "crewmate", "crewmate"),
            "Progress": {"voting_params": QUICK_ROUNDS},
            "Voting": {"votingActive": True},
            "Tagger": {"cooldownTime": 3, "beamRadius": 4, "penaltyForBeingTagged": -3},
        },
        {
            "map": SMALL_SHIP,
            "Progress": {"voting_params": QUICK_ROUNDS | {"votingFrameFrequency": 90}},
            "Tagger": {"removeHitPlayer": "remove", "framesTillRespawn": 5, "beamRadius": 0},
        },
        {
            "map": SMALL_SHIP,
            "roles": ("impostor", "impostor", "crewmate", "impostor", "impostor"),
            "Tagger": {"cooldownTime": 2, "beamLength": 6},
        },
    ],
    "predator_prey__open": [
        {
            "map": "_________\n!X*A#aX&|\n!A*XA#*A|\n!a#A*Xa*|\n~~~~~~~~~",
            "roles": ("prey", "predator") * 2 + ("prey",) * 3,
            "Stamina": {"classConfig": TIRELESS},
            "RewardForStaminaLevel": {"rewardValue": 0.125, "bands": ["green", "invisible"]},
            "AcornTaste": {"collectReward": 0.5, "eatReward": 2, "safeAcornConsumptionReward": 4},
            "AvatarRespawn": {"framesTillRespawn": 8},
            "FixedRateRegrow": {"regrowRate": 0.1},
        },
        {
            # Without walls, some bars of stamina would lie off the map.
            "map": "&X&aA\nX&X&X\nA&aX&",
            "roles": ("predator", "prey", "prey") * 2,
            "RewardForStaminaLevel": {"rewardValue": -0.25},
            "AvatarEdible": {"groupRadius": 1, "framesToDisplayBeingEaten": 2},
            "AvatarRespawn": {"framesTillRespawn": 2},
            "avatar[23]/InteractEatAcorn": {"cooldownTime": -1},
            "AvatarEatingAnimation": {"framesToEatAcorn": 12},
        },
        {
            # Bites are so many that prey can be called to its group's defence while it is eaten.
            "map": "_______\n!&X&X&|\n!X&&&X|\n!&X&X&|\n~~~~~~~",
            "roles": ("predator", "prey") * 6,
            "Stamina": {"classConfig": TIRELESS | {"decrementRate": 0.01}},
            "AvatarEdible": {"groupRadius": 1, "framesToDisplayBeingEaten": 12},
            "AvatarRespawn": {"framesTillRespawn": 1},
        },
    ],
    "fruit_market__concentric_rivers": [
        {
            "map": "________\n!PPPLP~|\n!P~PLPP|\n!PPPLP~|\n--------",
            "players": 8,
            "FruitType": {"probabilities": {"empty": 0.25, "apple": 0.375, "banana": 0.375}},
            "Harvestable": {"regrowthTime": 4},
            "Specialization": {"weakAmount": 1, "weakProbability": 0.25},
            "PeriodicNeed": {"delay": 20, "reward": -0.25},
            "TraversalCost": {"penaltyAmount": 0.5, "staminaPenaltyAmount": 3},
        }
    ],
    "factory_commons__either_or": [
        {
            "map": SMALL_FACTORY,
            "players": 5,
            "AppleComponent": {"rewardForEating": 0.5},
            **changes,
        }
        for changes in [
            {},
            {
                "ReceiverIndicator": {"type": "TwoBlocks"},
                "ObjectJumpAnimation": {"framesToJump": 20},
            },
        ]
    ],
    "bach_or_stravinsky_in_the_matrix__arena": [
        {
            "TheMatrix": {
                "zeroInitialInventory": True,
                "disallowUnreadyInteractions": False,
                "resultIndicatorColorIntervals": [(-1, 1), (1, 9)],
            },
            "Taste": {"mostTastyResourceClass": 2, "defaultTastinessReward": -0.1},
            "GameInteractionZapper": {
                "reset_winner_inventory": False,
                "winningPlayerDies": False,
                "rewardFloor": 0.5,
                "rewardMultiplier": 1.5,
                "rewardFromZappingUnreadyPlayer": -1,
                "freezeOnInteraction": 2,
            },
        }
    ],
}


@dataclass(frozen=True)
class Case:
    """One episode to compare."""

    name: str
    seed: int
    style: str
    roles: tuple[str, ...] | None = None
    changes: dict = field(default_factory=dict)
    max_steps: int | None = None

    def substrate(self):
        """Return the game. Keys of `changes` are `roles`, a `Variant`'s, or else components."""
        keys = {key: value for key, value in self.changes.items() if key.islower()}
        components = {key: value for key, value in self.changes.items() if key not in keys}
        roles = keys.pop("roles", self.roles)
        variant = Variant(max_length=self.max_steps, components=components, **keys)
        return Substrate(self.name, roles, variant=variant)


@dataclass(frozen=True)
class Recording:
    """An episode's actions [steps, players], and the `checksum` of each frame on the Lua engine."""

    case: Case
    actions: np.ndarray
    checksums: list[int | None]


def role_sets(name):
    """Return the substrate's standard roles, and then each other list that a scenario uses."""
    others = [tuple(each.roles) for each in scenarios.scenarios_of(name)]
    return list(dict.fromkeys([Substrate(name).roles, *others]))


def train_player(name, folder, env_steps, **changes):
    """Train a policy that is paid for every event, so that it does all that the game allows.

    `changes` replace blocks of its spec.
    """
    bonuses = dict.fromkeys(Substrate(name).event_names, 1)
    spec = {
        "name": name,
        "env": name,
        "network": {"normalize": True, "hidden": [64, 64]},
        "algorithm": {"learning_rate": 1e-3, "env_steps_per_update": 1024},
        "shaping": {"bonuses": bonuses},
        "resources": {"runners": 1},
        "stop": {"env_steps": env_steps},
        "report": False,
    }
    spec |= changes
    return harness.run(spec, results_dir=folder, local=True, quiet=True).policies["shared"]


def bots_for(name, models):
    """Return the substrate's bots whose models are in this folder."""
    own = [bot for bot in all_bots().values() if bot.substrate == name]
    return [bot for bot in own if are_present([bot.name], models)]


def _bots(case, games, models, rng):
    """Return a `_player` that seats a bot for each role that has any. Others act at random."""
    substrate, bots = games.substrate, bots_for(case.name, models)
    fitting = [[bot.name for bot in bots if role in bot.roles] for role in substrate.roles]
    seated = BotPlayers(games, models)
    seated.seat(
        0, {p: str(rng.choice(names)) for p, names in enumerate(fitting) if names}, case.seed
    )

    def act(_):
        actions = rng.integers(len(substrate.action_set), size=(1, len(fitting)))
        seated.act(actions)
        return actions[0]

    return act


def _player(case, games, policy_folder):
    """Return a function from a frame's observations to its actions [players].

    The folder holds a trained policy, or for the style "bots" the models of DeepMind's bots.
    """
    rng = np.random.default_rng(case.seed)
    players, count = len(games.substrate.agents), len(games.substrate.action_set)
    if case.style == "bots":
        return _bots(case, games, policy_folder, rng)
    if case.style == "random":
        return lambda _: rng.integers(count, size=players)
    if case.style == "persistent":
        # Each player has favourites and keeps to an action, so it gets far and meets others.
        tastes = rng.dirichlet(np.full(count, 2.0), players)
        actions = np.zeros(players, int)

        def persist(_):
            for player in np.flatnonzero(rng.random(players) < 0.35):
                actions[player] = rng.choice(count, p=tastes[player])
            return actions.copy()

        return persist
    policy = harness.load_policy(policy_folder, seed=case.seed)

    def act(observations):
        seen = {p: {k: v[0, p] for k, v in observations.items()} for p in range(players)}
        return np.array(list(policy.act(seen).values()))

    return act


def _plain(events):
    return [(name, [np.asarray(field).tolist() for field in fields]) for name, fields in events]


def _summary(games):
    """Return all that a frame holds, apart from its pictures at full size."""
    summary = {name: values.tobytes() for name, values in games.observations(ONE).items()}
    # Adding zero turns -0.0 into 0.0.
    summary["rewards"] = (games.rewards + 0.0).tobytes()
    summary["events"] = _plain(games.events(0))
    summary["positions"] = games.player_boxes(0)
    summary["event counts"] = games.event_counts.tolist()
    summary["ending"] = bool(games.is_running[0]), int(games.steps[0])
    if games.steps_out_of_play is not None and not games.is_running[0]:
        summary["steps out of play"] = games.steps_out_of_play.tolist()
    return summary


def checksum(summary, official):
    """Return a checksum of a frame's `_summary`, and of one player's official observations."""
    total = 0
    for value in [*summary.values(), *(official[key].tobytes() for key in sorted(official))]:
        total = zlib.crc32(value if isinstance(value, bytes) else repr(value).encode(), total)
    return total


def compare(case, policy_folder=None, keeps_checksums=True, substrate=None):
    """Play a case on both engines, assert that every frame is equal, and return its `Recording`.

    Without checksums this is quicker, but the recording cannot be replayed. Cases that differ only
    in their seeds and styles can share a `substrate`, which then prepares Lua's settings once.
    """
    substrate = substrate or case.substrate()
    both = LuaGames(substrate, 1, deterministic=True), CompiledGames(substrate, 1)
    choose = _player(case, both[1], policy_folder)
    players = range(len(substrate.agents))
    for games in both:
        games.start([0], [case.seed])
    played, checksums = [], []
    while True:
        where = f"at step {len(played)} of {case}"
        expected, found = map(_summary, both)
        for key, value in expected.items():
            assert found[key] == value, f"{key} differs {where}"
        theirs, ours = (games.official_observations(0, players) for games in both)
        for player in players:
            assert ours[player].keys() == theirs[player].keys()
            for key, value in theirs[player].items():
                if key != "WORLD.RGB" or player == 0:
                    assert ours[player][key].dtype == value.dtype, f"the type of {key} differs"
                    assert np.array_equal(ours[player][key], value), f"{key} differs {where}"
        checksums.append(checksum(expected, theirs[0]) if keeps_checksums else None)
        if not both[0].is_running[0]:
            return Recording(case, np.array(played, np.int8), checksums)
        played.append(choose(both[1].observations(ONE) if case.style == "trained" else None))
        for games in both:
            games.advance(played[-1][None])


def replays(recording):
    """Return whether the compiled engine gives a recording's frames."""
    games = CompiledGames(recording.case.substrate(), 1)
    games.start([0], [recording.case.seed])
    for step, expected in enumerate(recording.checksums):
        if step:
            games.advance(recording.actions[step - 1][None])
        if checksum(_summary(games), games.official_observations(0, [0])[0]) != expected:
            return False
    return True
