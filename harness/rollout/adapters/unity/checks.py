"""What can be known of a Unity run before its game connects. No player is started for it."""

from collections.abc import Iterator

import gymnasium as gym

from envs.errors import EnvSetupError, describe_exception
from envs.references import resolve
from envs.unity.builds import find_program
from envs.unity.side_channels import channel_id_of, encode_parameter
from harness.data.plan import Plan
from harness.policy.description import PolicyDescription
from harness.spec.environment import UnitySpec
from harness.spec.model import FaultsSpec
from harness.spec.patterns import is_pattern
from harness.spec.resolving import Phase

_HIGHEST_PORT = 65535


def expected_policies(plan: Plan) -> list[str] | None:
    """None if only the game can tell."""
    env, sharing = plan.spec.env, plan.spec.policies.sharing
    assert isinstance(env, UnitySpec)
    if isinstance(sharing, dict):
        return list(dict.fromkeys(sharing.values()))
    if sharing == "shared":
        return ["shared"]
    if sharing == "by_team" or any(map(is_pattern, env.behaviours)):
        return None
    return [str(plan.policy_for_behaviour(name, 0)) for name in env.behaviours]


def possible_policies(plan: Plan) -> list[str] | None:
    """Like `expected_policies`, but with a policy for each of the usual Team Ids."""
    names = getattr(plan.spec.env, "behaviours", [])
    if plan.spec.policies.sharing != "by_team" or any(map(is_pattern, names)):
        return expected_policies(plan)
    return [str(plan.policy_for_behaviour(name, team)) for name in names for team in range(100)]


def placeholders(plan: Plan) -> dict[str, PolicyDescription]:
    """Policies of made-up spaces, which show whether two phases' networks fit each other."""
    space: gym.Space = gym.spaces.Discrete(2)
    return {
        name: PolicyDescription.for_spaces(plan.spec.network_for(name), space, space)
        for name in expected_policies(plan) or ["any"]
    }


def missing_build(phase: Phase) -> str | None:
    try:
        if path := getattr(phase.spec.env, "path", None):
            find_program(path)
    except EnvSetupError as error:
        return phase.problem("env.path", str(error))
    return None


def problems(phase: Phase, env: UnitySpec) -> Iterator[str]:
    spec, players = phase.spec, phase.spec.resources.env_count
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
        for option in ("agent_id", "previous_action"):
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
    if env.path is None:
        for key in ("args", "no_graphics", "no_graphics_monitor", "base_port"):
            if getattr(env, key):
                remedy = " Its port is env.editor_port." if key == "base_port" else ""
                yield f"env.{key} has no effect on the Editor.{remedy}"
    elif env.editor_port != UnitySpec.model_fields["editor_port"].default:
        yield "env.editor_port has no effect on a build. Its port is env.base_port."
    if plan.spec.faults.hang_timeout != FaultsSpec().hang_timeout:
        yield "How long a Unity player may hang is env.timeout, not faults.hang_timeout."
