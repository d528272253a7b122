"""The table of environment kinds. Each is imported only when a spec asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from envs.description import EnvDescription
from envs.errors import EnvSetupError, describe_exception
from harness.spec.environment import CustomEnvSpec, MeltingPotSpec

ParameterSets = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class EnvKind:
    # (its spec, the runner's index, the index within the runner) -> a `MultiAgentEnv`
    make: Callable[[Any, int, int], Any]
    # Checks the environment before training, also with each set of parameters that it will get.
    inspect: Callable[[Any, ParameterSets], EnvDescription]


def _make_melting_pot(spec: MeltingPotSpec, runner: int, index: int) -> Any:
    from envs.meltingpot import MeltingPotEnv

    return MeltingPotEnv(spec.model_dump(exclude={"kind"}))


def _inspect_melting_pot(spec: MeltingPotSpec, parameter_sets: ParameterSets) -> EnvDescription:
    from envs.meltingpot.engine import Engine
    from envs.meltingpot.substrate import Substrate

    if any(parameter_sets):
        raise EnvSetupError("Melting Pot takes no parameters. Its lessons can change shaping.")
    substrate = Substrate(spec.substrate, spec.roles, spec.observations, spec.downsample)
    if spec.roles is not None:
        try:  # Only the engine knows whether the map has room for these players.
            Engine(substrate, seed=1, deterministic=False).advance([0] * len(spec.roles))
        except (ValueError, RuntimeError) as error:
            raise substrate.roles_error(str(error).split("\n")[0].rpartition(": ")[2]) from None
    return substrate.describe()


def _make_custom(spec: CustomEnvSpec, runner: int, index: int) -> Any:
    from envs.custom import make_env

    return make_env(spec.factory, spec.args, runner, index)


def _inspect_custom(spec: CustomEnvSpec, parameter_sets: ParameterSets) -> EnvDescription:
    from envs.contract import check_env

    env = _make_custom(spec, 0, 0)
    try:
        # The first set goes last, so that the check plays what training starts with.
        for parameters in filter(None, reversed(parameter_sets)):
            if not hasattr(env, "set_parameters"):
                raise EnvSetupError(
                    f"'{spec.factory}' takes no parameters. Give it a method "
                    "`set_parameters(self, parameters)`, or pass fixed values as env.args."
                )
            try:
                env.set_parameters(parameters)
            except Exception as error:
                cause = describe_exception(error)
                raise EnvSetupError(f"set_parameters({parameters}) raised {cause}.") from error
        return check_env(env)
    finally:
        env.close()


KINDS = {
    "meltingpot": EnvKind(_make_melting_pot, _inspect_melting_pot),
    "custom": EnvKind(_make_custom, _inspect_custom),
}
