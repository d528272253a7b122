"""A user's RLlib, PettingZoo or Gymnasium environment, made by `env.factory`."""

import contextlib
import functools
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING

from envs.description import EnvDescription
from envs.digests import GameIdentity
from envs.errors import EnvSetupError, describe_exception
from envs.meltingpot import forks
from envs.watchdog import HangError, watching
from harness.redaction import redact
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.spec.blocks.environment import CustomEnvSpec
from harness.spec.variables import with_values

if TYPE_CHECKING:
    from envs.custom import MultiAgentEnv
    from harness.rollout.adapters.one_by_one import EnvAdapter
    from harness.rollout.stage import Stage


class CustomKind(EnvKind[CustomEnvSpec]):
    """The kind `custom`. RLlib and torch are imported only when the game is made."""

    unknown_event_remedy = " List rare events in its `event_names`."

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Make the game, give it each set of parameters, and play it against the contract."""
        from envs.contract import check_env

        try:
            with watching(self.hang_timeout):
                env = self._make(runner_index=0, index=0, searches_infos=True)
        except HangError as error:
            raise EnvSetupError(
                f"'{self.env.factory}' {error}. If it is slow, raise that."
            ) from None
        try:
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
            return check_env(
                env,
                with_global_state=with_global_state,
                hang_timeout=self.hang_timeout,
                finds_masks=self.env.find_masks,
            )
        finally:
            with contextlib.suppress(HangError), watching(self.hang_timeout):
                env.close()

    def make_adapter(self, stage: "Stage", index: int) -> "EnvAdapter":
        from harness.rollout.adapters.users_env import UsersEnvAdapter

        make_env = functools.partial(self._make, stage.runner_index, index, stage.game.has_masks)
        return UsersEnvAdapter(stage, index, make_env, self.env)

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

    def _make(self, runner_index: int, index: int, searches_infos: bool) -> "MultiAgentEnv":
        from envs.custom import make_env
        from envs.masks import with_flat_masks

        forks.make_default(self.env.fork)
        args = self.env.args
        env = make_env(self.env.factory, with_values(args), runner_index, index, redact(args))
        return with_flat_masks(env, searches_infos) if self.env.find_masks else env
