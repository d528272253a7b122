"""Checks a Unity run before its game connects, without starting a player."""

import ipaddress
from collections.abc import Iterator

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from envs.unity.side_channels import channel_id_of, encode_parameter
from harness.data.plan import Plan
from harness.spec.blocks.environment import UnitySpec
from harness.spec.model import FaultsSpec
from harness.spec.resolving import Phase

_HIGHEST_PORT = 65535


def problems(phase: Phase, env: UnitySpec) -> Iterator[str]:
    """Yield a problem for each setting that Unity or its exported models cannot work with."""
    spec = phase.spec
    players = spec.resources.env_count
    if env.path is None and players > 1:
        key = "runners" if spec.resources.runners > 1 else "envs_per_runner"
        text = "the Editor is a single player. For more, name a build with --env."
        yield phase.problem(f"resources.{key}", text)
    if env.base_port and env.base_port + players - 1 > _HIGHEST_PORT:
        yield phase.problem("env.base_port", f"leaves no room for {players} players. Lower it.")
    if any("\0" in argument for argument in env.args):
        yield phase.problem("env.args", "cannot hold a NUL character. Remove it.")
    if spec.policies.sharing == "independent":
        text = "a Unity agent has no lasting name. Use by_role, by_team, shared or a mapping."
        yield phase.problem("policies.sharing", text)
    for key, network in spec.blocks("network").items():
        for option in ("agent_id", "previous_action", "previous_reward"):
            if getattr(network, option):
                text = "Unity could not give it to the exported model. Turn it off."
                yield phase.problem(f"{key}.{option}", text)
    tables = {"env": env.parameters} | {k: each.parameters for k, each in spec.lessons().items()}
    for key, parameters in tables.items():
        for name, parameter in parameters.items():
            try:
                encode_parameter(name, parameter.model_dump(exclude_none=True), seed=0)
            except EnvSetupError as error:
                yield phase.problem(f"{key}.parameters", str(error))
    for reference in env.side_channels:
        try:
            channel_id_of(resolve(reference)())
        except EnvSetupError as error:
            yield phase.problem("env.side_channels", str(error))
        except Exception as error:
            text = f"{reference}() raised {describe_exception(error)}."
            yield phase.problem("env.side_channels", text)


def warnings_about(plan: Plan, env: UnitySpec) -> Iterator[str]:
    """Yield a warning for each setting that has no effect on the Editor, or on a build."""
    if env.path is None:
        for key in ("args", "no_graphics", "no_graphics_monitor", "base_port"):
            if getattr(env, key):
                remedy = " Its port is env.editor_port." if key == "base_port" else ""
                yield f"env.{key} has no effect on the Editor.{remedy}"
        if not ipaddress.ip_address(env.editor_address).is_loopback:
            yield f"Whoever reaches port {env.editor_port} of this machine can pose as the game."
    else:
        if env.editor_port != UnitySpec.model_fields["editor_port"].default:
            yield "env.editor_port has no effect on a build. Its port is env.base_port."
        if env.editor_address != UnitySpec.model_fields["editor_address"].default:
            yield "env.editor_address has no effect on a build, which runs on this machine."
    if plan.spec.faults.hang_timeout != FaultsSpec().hang_timeout:
        yield "How long a Unity player may hang is env.timeout, not faults.hang_timeout."
