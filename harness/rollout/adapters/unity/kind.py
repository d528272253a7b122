"""What the harness needs to know about Unity games, without starting a player."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from envs.description import GROUP_REWARD, EnvDescription
from envs.digests import GameIdentity
from envs.errors import EnvSetupError
from envs.unity.builds import build_identity, find_program
from harness.data.plan import Plan
from harness.rollout.adapters.kind import EnvKind, ParameterSets
from harness.rollout.adapters.unity import checks
from harness.rollout.adapters.unity.names import policy_for_behaviour
from harness.spec.blocks.environment import UnitySpec
from harness.spec.patterns import is_pattern
from harness.spec.resolving import Phase
from harness.text import counted

if TYPE_CHECKING:
    from harness.rollout.adapters.one_by_one import EnvAdapter
    from harness.rollout.stage import Stage

_USUAL_TEAM_IDS = range(100)


class UnityKind(EnvKind[UnitySpec]):
    """The kind `unity`: a build in `env.path`, or else the Editor."""

    runs_in_own_process = True
    exports_with_checkpoints = True

    def inspect(self, parameter_sets: ParameterSets, with_global_state: bool) -> EnvDescription:
        """Return a description without agents, as only a running game reports its behaviours."""
        return EnvDescription({}, {}, event_names=(GROUP_REWARD,))

    def make_adapter(self, stage: "Stage", index: int) -> "EnvAdapter":
        from harness.rollout.adapters.unity.adapter import UnityAdapter

        return UnityAdapter(stage, index, self.env)

    def problems(self, phase: Phase) -> Iterator[str]:
        return checks.problems(phase, self.env)

    def warnings(self, plan: Plan) -> Iterator[str]:
        return checks.warnings_about(plan, self.env)

    def missing_program(self) -> str | None:
        try:
            if self.env.path:
                find_program(self.env.path)
        except EnvSetupError as error:
            return str(error)
        return None

    def expected_policies(self, plan: Plan) -> list[str] | None:
        """Return the policies of the behaviours that the spec names, unless it has patterns."""
        sharing = plan.spec.policies.sharing
        if isinstance(sharing, dict):
            return list(dict.fromkeys(sharing.values()))
        if sharing == "shared":
            return ["shared"]
        if sharing == "by_team" or any(map(is_pattern, self.env.behaviours)):
            return None
        return [str(self.policy_for_slot(plan, name, "0")) for name in self.env.behaviours]

    def possible_policies(self, plan: Plan) -> list[str] | None:
        """With `by_team`, return a policy for each behaviour and each of the usual Team Ids."""
        names = self.env.behaviours
        if plan.spec.policies.sharing != "by_team" or any(map(is_pattern, names)):
            return self.expected_policies(plan)
        return [
            str(self.policy_for_slot(plan, name, str(team)))
            for name in names
            for team in _USUAL_TEAM_IDS
        ]

    def slot_names(self, plan: Plan) -> list[str]:
        return self.env.behaviours

    def policy_for_slot(self, plan: Plan, slot: str, team: str) -> str | None:
        return policy_for_behaviour(self.env, plan.spec.policies, slot, int(team))

    def describe(self, plan: Plan) -> list[str]:
        game = f"{counted(plan.spec.resources.env_count, 'player')} of {self.env.path}"
        unit = "behaviour and team" if plan.spec.policies.sharing == "by_team" else "behaviour"
        policies = self.expected_policies(plan) or [f"one for each {unit}"]
        return [
            f"Game: {game if self.env.path else 'the Unity Editor, once this says to press Play'}.",
            f"Policies: {', '.join(policies)}.",
        ]

    def game_identity(self) -> GameIdentity | None:
        """Return None for the Editor, and for a build that is not on this machine."""
        if self.env.path is None or self.missing_program():
            return None
        return build_identity(self.env.path)

    def changeable_keys(self) -> list[str]:
        """Allow every key: games are rebuilt and moved. Spaces are checked on connecting."""
        return [key for key in UnitySpec.model_fields if key != "kind"]

    @property
    def timeout(self) -> float:
        return self.env.timeout

    @property
    def is_single_instance(self) -> bool:
        return self.env.path is None

    @property
    def has_fixed_ports(self) -> bool:
        return self.env.path is None or self.env.base_port is not None

    def node_problems(self) -> Iterator[str]:
        if missing := self.missing_program():
            remedy = "It was not sent, so put it in the image or on a shared disk."
            yield f"{missing} {remedy}"

    def for_evaluation(self) -> UnitySpec:
        """Let the players take free ports, since training's players may hold `base_port`."""
        return self.env.model_copy(update={"base_port": None})

    def why_no_video(self) -> str:
        return (
            "Unity sends no picture of the whole world, so there can be no video. "
            "`train --resume RUN --inference` shows the game in its own window."
        )
