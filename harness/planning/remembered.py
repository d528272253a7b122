"""The fork or build that a run has played, and whether that is the one at hand."""

from envs.digests import GameIdentity
from envs.errors import EnvSetupError
from harness.data.plan import Plan
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of


def game_of(plan: Plan) -> GameIdentity | None:
    """Return the fork of Melting Pot or the Unity build that a plan plays, if it plays one."""
    try:
        return kind_of(plan.spec.env).game_identity()
    except EnvSetupError as error:
        raise InputError(str(error)) from None
