"""DeepMind's Melting Pot substrates."""

import dataclasses
import functools
import shutil
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from envs import sent
from envs.description import EnvDescription
from envs.digests import GameIdentity, files_under, source_digest
from envs.errors import EnvSetupError, suggest
from envs.games import Games
from envs.meltingpot import forks, imports, install
from envs.meltingpot.bots import catalogue
from envs.meltingpot.changeable import describe_changeable
from envs.meltingpot.engines import choose_engine, make_games
from envs.meltingpot.games import SubstrateGames
from envs.meltingpot.names import DOWNLOAD
from envs.meltingpot.pixels import SPRITE
from envs.meltingpot.scenarios import Scenario
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.rollout.adapters.meltingpot_games import (
    compiled_episode_length,
    description_of,
    find_scenarios,
    models_in,
    other_spaces,
    package_of,
    roles_of,
    root_of,
    spaces_of,
    substrate_of,
)
from harness.rollout.game import Game
from harness.spec.blocks.environment import MeltingPotSpec

if TYPE_CHECKING:
    import torch

    from envs.meltingpot.bots.players import BotPlayers
    from envs.meltingpot.device.bots import DeviceBot
    from envs.meltingpot.device.games import DeviceGames
    from envs.meltingpot.env import MeltingPotEnv
    from harness.rollout.adapters.one_by_one import EnvAdapter
    from harness.rollout.stage import Stage

_LEVEL_SUFFIXES = (".lua", ".png")


class MeltingPotKind(EnvKind[MeltingPotSpec]):
    """The kind `meltingpot`. An engine is loaded only when a substrate is built."""

    has_games = True

    def __init__(self, env: MeltingPotSpec) -> None:
        super().__init__(env)
        if env.downsample:
            self.small_image_remedy = "Set env.downsample: false"

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Describe the substrate. Play one step, which compiles its level or checks its roles."""
        env = self.env
        if any(parameter_sets):
            raise EnvSetupError(
                "Melting Pot takes no parameters. Give its lessons `env` or `shaping`."
            )
        substrate = self._substrate()
        engine, note = choose_engine(substrate, env.engine, env.deterministic)
        if not substrate.is_standard or engine == "compiled":
            games = make_games(substrate, 1, engine, deterministic=engine == "compiled")
            try:  # Only the engine knows whether the map has room for these players.
                games.start([0], [1])
                games.advance(np.zeros((1, len(substrate.agents)), np.int64))
            except (ValueError, RuntimeError) as error:
                raise substrate.start_error(error) from None
            games.observations(slice(1))
        else:
            imports.import_dmlab2d()
        side = SPRITE if engine == "compiled" and not env.downsample else None
        return dataclasses.replace(
            description_of(env, substrate),
            global_state_shape=substrate.state_shape if with_global_state else None,
            engine=engine,
            engine_note=note,
            tile_side=side,
        )

    def describe_changeable(self) -> list[str]:
        return describe_changeable(self._substrate())

    def warnings(self, plan: Plan) -> Iterator[str]:
        if self.env.bots and not (plan.spec.has_bots or plan.spec.evaluation):
            yield "No bot plays in this run, so env.bots only serves later evaluations."

    def make_adapter(self, stage: "Stage", index: int) -> "EnvAdapter":
        from harness.rollout.adapters.multi_agent_env import MultiAgentEnvAdapter

        make = functools.partial(self.make_env, stage.game, stage.runner_index, index)
        return MultiAgentEnvAdapter(stage, index, make, {})

    def make_env(self, game: Game, runner_index: int, index: int) -> "MeltingPotEnv":
        return self._make(game.engine or self.env.engine)

    def make_games(self, game: Game, count: int) -> Games:
        engine = game.engine or self.env.engine
        return make_games(self._substrate(), count, engine, self.env.deterministic)

    def why_no_device_games(self) -> str | None:
        if self._compiled_episode_length is None:
            return super().why_no_device_games()
        is_known = self._substrate().draw_bounds is not None
        return None if is_known else "their config draws its settings in Python"

    def make_device_games(self, count: int, device: "torch.device") -> "DeviceGames":
        from envs.cuda.launching import Gpu
        from envs.meltingpot.device.games import DeviceGames
        from envs.meltingpot.device.self_check import require_equal_games

        gpu, substrate = Gpu(str(device)), self._substrate()
        games = DeviceGames(substrate, count, gpu)
        require_equal_games(substrate, gpu, games.world)
        return games

    @property
    def can_build_ahead(self) -> bool:
        return self._compiled_episode_length is None

    @property
    def can_run_in_threads(self) -> bool:
        return self._compiled_episode_length is not None

    def game_identity(self) -> GameIdentity | None:
        """Return that of a fork, of a Lua level of the user's own, or of both together."""
        package, level = package_of(self.env), self.level_files()
        if not level:
            return package.identity
        if package.identity is None:
            return {"name": self._substrate().level_name, "digest": source_digest(level)}
        files = package.files | {f"../{name}": path for name, path in level.items()}
        return {"name": package.identity["name"], "digest": source_digest(files)}

    def level_files(self) -> dict[str, Path]:
        substrate = self._substrate() if self.env.config or self.env.fork else None
        if substrate is None or substrate.is_stock_level:
            return {}
        return {
            name: path
            for name, path in files_under(substrate.level_folder, lambda name: False).items()
            if path.suffix in _LEVEL_SUFFIXES
        }

    def changeable_keys(self) -> list[str]:
        return ["deterministic", "engine", "device", "bots", "fork", "observations"]

    @classmethod
    def ship(cls, code: Path) -> None:
        """Copy Melting Pot without its bots. A node of another platform installs its own engine."""
        stock = forks.find_published()
        for name, found in [
            ("meltingpot", stock and stock.folder),
            ("dmlab2d", install.find_package("dmlab2d")),
        ]:
            if found:
                target = install.shipped_folder(name, code / "envs" / "meltingpot") / name
                ignore = shutil.ignore_patterns("__pycache__", "assets", "*_test.py")
                shutil.copytree(found, target, ignore=ignore, dirs_exist_ok=True)

    def node_problems(self) -> Iterator[str]:
        try:
            if self._compiled_episode_length is None:
                imports.import_dmlab2d()
            self._substrate()
            if self.env.bots:
                models_in(self.env.bots)
        except (EnvSetupError, InputError) as error:
            yield str(error)

    @property
    def game(self) -> Hashable:
        return self.env.kind, self.env.substrate or self.env.config

    @property
    def substrate(self) -> str | None:
        return self.env.substrate

    def find_scenarios(self, name: str) -> dict[str, Scenario]:
        if self.env.substrate is None:
            raise InputError(
                f"{self.env.config} has no scenarios. Say whose to play with env.substrate."
            )
        return find_scenarios(name, self.env.substrate, package_of(self.env))

    def in_scenario(self, plan: Plan, scenario: Scenario) -> Plan:
        official = dict.fromkeys(["roles", *(each.name for each in dataclasses.fields(Variant))])
        env = self.env.model_copy(
            update={**official, "fork": self.env.fork, "scenario": scenario.name}
        )
        try:
            game = description_of(env, substrate_of(env))
        except EnvSetupError as error:
            raise InputError(f"{other_spaces(scenario)} {error}") from None
        if spaces_of(self._substrate().describe()) != spaces_of(game):
            raise InputError(other_spaces(scenario))
        return dataclasses.replace(
            plan,
            spec=plan.spec.model_copy(update={"env": env}),
            assignment=dict.fromkeys(game.agents, next(iter(plan.policies))),
            teams=game.teams,
            event_names=game.event_names,
            roles=game.roles,
            bot_slots=game.bot_slots,
        )

    def with_bots_in(self, named: str) -> MeltingPotSpec:
        folder = models_in(named)
        # Each node of a cluster has its own download, or its own copy of what was sent.
        is_by_node = named == DOWNLOAD or sent.local(named) != named
        return self.env.model_copy(update={"bots": named if is_by_node else str(folder)})

    def bot_mismatch(self, bot: str, roles: Collection[str]) -> str | None:
        if bot == catalogue.NO_OP_BOT:
            return None
        substrate = self.env.substrate
        bots = catalogue.all_bots(package_of(self.env))
        own = {name: each for name, each in bots.items() if each.substrate == substrate}
        if bot not in own:
            return f"'{bot}' is not a bot of {substrate}. {suggest(bot, own)}"
        if lacking := sorted(set(roles) - own[bot].roles):
            return f"{bot} plays only as {', '.join(sorted(own[bot].roles))}, not as {lacking[0]}."
        return None

    def why_no_bots(self, bots: Sequence[str], setting: str) -> str | None:
        if problem := self._unfit_for_bots():
            return problem
        models, package = self._models(), package_of(self.env)
        if not catalogue.are_present(bots, models, package):
            return (
                f"The bots are not in {models}. Fetch DeepMind's by setting {setting} to "
                f"{DOWNLOAD}, or set it to their folder."
            )
        try:
            return catalogue.why_unplayable(bots, models, package)
        except EnvSetupError as error:
            return str(error)

    def why_no_device_bots(self, bots: Sequence[str]) -> str | None:
        return catalogue.why_not_on_device(bots, self._models(), self._substrate())

    def make_device_bots(self, bots: Sequence[str], games: "DeviceGames") -> dict[str, "DeviceBot"]:
        from envs.meltingpot.device.bots import bots_in

        return bots_in(games, bots, self._models())

    def make_bots(self, games: Games) -> "BotPlayers":
        from envs.meltingpot.bots.players import BotPlayers

        assert isinstance(games, SubstrateGames)
        return BotPlayers(games, self._models())

    @property
    def _compiled_episode_length(self) -> int | None:
        """The least length of an episode if the compiled engine plays it, and otherwise None."""
        try:
            return compiled_episode_length(self.env.model_dump_json(), package_of(self.env))
        except EnvSetupError:  # `inspect` reports it, with its place in the spec.
            return None

    def _substrate(self) -> Substrate:
        return substrate_of(self.env)

    def _unfit_for_bots(self) -> str | None:
        """Return which observation of the published game this one has changed, if any."""
        own = self._substrate()
        if own.is_standard or self.env.substrate is None:
            return None
        official = Substrate(self.env.substrate, variant=Variant(fork=str(forks.published().root)))
        for name in official.official_names[0]:
            if name not in own.official_names[0] or own.shape_of(name) != official.shape_of(name):
                return (
                    f"DeepMind's bots need {name} as the official game has it, with the shape "
                    f"{official.shape_of(name)}. Undo that change, or play without bots."
                )
        return None

    def _models(self) -> Path:
        """Return the folder of the bots' models. By default, a fork's own come first."""
        own = package_of(self.env).folder / "assets" / "saved_models"
        return own if self.env.bots is None and own.is_dir() else models_in(self.env.bots)

    def _make(self, engine: str) -> "MeltingPotEnv":
        from envs.meltingpot.env import MeltingPotEnv

        settings = self.env.model_dump(exclude={"kind", "scenario", "bots", "device"})
        settings |= {"engine": engine, "roles": roles_of(self.env), "fork": root_of(self.env)}
        return MeltingPotEnv(settings)
