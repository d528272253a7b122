"""A user's RLlib, PettingZoo or Gymnasium environment or batch, made by `env.factory`."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from envs.description import BATCH_SIZES, EnvDescription
from envs.digests import GameIdentity
from envs.errors import EnvSetupError, describe_exception
from envs.meltingpot import forks
from envs.watchdog import HangError, watching
from harness.data.plan import Plan
from harness.redaction import redact
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.rollout.game import Game
from harness.spec.blocks.environment import CustomEnvSpec
from harness.spec.variables import with_values

if TYPE_CHECKING:
    from envs.batches.batch import Batch
    from envs.custom import MultiAgentEnv
    from harness.rollout.adapters.one_by_one import EnvAdapter
    from harness.rollout.stage import Stage

# The games of the batch that is checked. Few games have so many players, so swapped axes show.
_CHECKED_GAMES = 11


class CustomKind(EnvKind[CustomEnvSpec]):
    """The kind `custom`. RLlib and torch are imported only when the game is made."""

    unknown_event_remedy = " List rare events in its `event_names`."

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Make the game, give it each set of parameters, and play it against the contract."""
        from envs.batches.batch import Batch
        from envs.contract import check_env

        try:
            with watching(self.hang_timeout):
                env = self._make(runner_index=0, index=0, searches_infos=True)
        except HangError as error:
            raise EnvSetupError(
                f"'{self.env.factory}' {error}. If it is slow, raise that."
            ) from None
        try:
            note, batch = None, getattr(env, "batch", None)
            if isinstance(batch, Batch):
                if not (note := _why_one_by_one(env, parameter_sets)):
                    return self._inspect_batch(with_global_state)
                note += ", so each game is a batch of one. resources.envs_per_runner counts them."
            # The first set goes last, so that the check plays what training starts with.
            for parameters in filter(None, reversed(parameter_sets)):
                if not hasattr(env, "set_parameters"):
                    raise EnvSetupError(
                        f"'{self.env.factory}' takes no parameters. Give it a method "
                        "`set_parameters(self, parameters)`, or pass fixed values as env.args."
                    )
                try:
                    env.set_parameters(parameters)
                except Exception as error:
                    cause = describe_exception(error)
                    raise EnvSetupError(f"set_parameters({parameters}) raised {cause}.") from error
            checked = check_env(
                env,
                with_global_state=with_global_state,
                hang_timeout=self.hang_timeout,
                finds_masks=self.env.find_masks,
            )
            return dataclasses.replace(
                checked, engine_note=note, batch_device=note and _device_of(batch)
            )
        finally:
            with contextlib.suppress(HangError), watching(self.hang_timeout):
                env.close()

    def make_adapter(self, stage: "Stage", index: int) -> "EnvAdapter":
        from harness.rollout.adapters.users_env import UsersEnvAdapter

        make_env = functools.partial(self.make_env, stage.game, stage.runner_index, index)
        return UsersEnvAdapter(stage, index, make_env, self.env)

    def make_batch(self, games: int, runner_index: int) -> "Batch":
        from envs.custom import make_batch

        forks.make_default(self.env.fork)
        args = self.env.args
        return make_batch(self.env.factory, with_values(args), games, runner_index, redact(args))

    @property
    def stated_games(self) -> int | None:
        stated = (self.env.args.get(name) for name in BATCH_SIZES)
        return next((int(each) for each in stated if isinstance(each, int | float)), None)

    def warnings(self, plan: Plan) -> Iterator[str]:
        games = plan.spec.resources.envs_per_runner
        if plan.is_batch and self.stated_games not in (None, games):
            yield (
                f"A batch has the {games} games of resources.envs_per_runner, and not the "
                f"{self.stated_games} of env.args."
            )
        resources = plan.spec.resources
        if (plan.batch_device or "").startswith("cuda"):
            if not resources.gpus:
                yield "The games need a GPU, and the run reserves none. Add --num-gpus 1."
            elif resources.runner_processes:
                yield "The games need a GPU, and runners reserve none. Set resources.runners: 0."

    def make_env(self, game: Game, runner_index: int, index: int) -> "MultiAgentEnv":
        return self._make(runner_index, index, game.has_masks)

    @property
    def notices_hangs(self) -> bool:
        return sys.platform != "win32"

    @property
    def game(self) -> Hashable:
        return self.env.kind, self.env.factory

    def game_identity(self) -> GameIdentity | None:
        return forks.package(self.env.fork).identity if self.env.fork else None

    def changeable_keys(self) -> list[str]:
        return ["parameters", "fork"]

    def _inspect_batch(self, with_global_state: bool) -> EnvDescription:
        from envs.batches.contract import check_batch

        with contextlib.closing(self.make_batch(_CHECKED_GAMES, 0)) as batch:
            checked = check_batch(batch, with_global_state, self.hang_timeout)
        return dataclasses.replace(checked, batch_device=_device_of(batch))

    def _make(self, runner_index: int, index: int, searches_infos: bool) -> "MultiAgentEnv":
        from envs.custom import make_env
        from envs.masks import with_flat_masks

        forks.make_default(self.env.fork)
        args = self.env.args
        env = make_env(self.env.factory, with_values(args), runner_index, index, redact(args))
        return with_flat_masks(env, searches_infos) if self.env.find_masks else env


def _device_of(batch: Any) -> str | None:
    """Return the name of the device of a batch that has been played, unless that is the CPU."""
    name = str(batch.device or "cpu")
    return None if name.startswith("cpu") else name


def _why_one_by_one(env: "MultiAgentEnv", parameter_sets: ParameterSets) -> str | None:
    """Return why the games of the batch that `env` holds cannot step together, if they cannot."""
    from envs.masks import MaskWrapper

    if isinstance(env, MaskWrapper):
        return "The action mask is not a flat part of the observation"
    return "Each episode has its own parameters" if any(parameter_sets) else None
