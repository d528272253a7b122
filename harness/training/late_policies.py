"""Creates the policies of behaviours that a game reports only while it runs, as Unity does."""

from collections.abc import Sequence

from harness.data import demonstrations
from harness.data.job import Job
from harness.errors import InputError, RunError
from harness.policy.description import PolicyDescription
from harness.spec.model import Spec
from harness.spec.patterns import matching
from harness.training.learning import Learning


def add(
    name: str, description: PolicyDescription, job: Job, learning: Learning, players: Sequence[str]
) -> list[str]:
    """Add a policy to `learning`, beside the run's `players`, and return lines for the user.

    Its first weights depend only on the job and its name, so every worker makes the same.
    """
    if clash := [other for other in players if other.lower() == name.lower()]:
        raise RunError(
            f"The names {clash[0]} and {name} are too alike for two players. Rename one, or "
            "map the behaviour to another name in policies.sharing."
        )
    for path in job.plan.spec.algorithm_for(name).demonstrations.values():
        try:
            demonstrations.load(path, description)
        except InputError as error:
            raise RunError(f"{name} cannot learn from its demonstrations. {error}") from None
    state, origin = job.inherit(name, description) if job.inherit else (None, None)
    learning.add_policies({name: description}, {name: state} if state else {})
    if description.network.users_class:
        from harness.exporting import to_onnx

        try:  # A model that cannot be made should fail here, and not at the first checkpoint.
            to_onnx(description, learning.weights(name))
        except InputError as error:
            raise RunError(str(error)) from None
    return [origin] if origin else []


def absence_notes(spec: Spec, players: Sequence[str]) -> list[str]:
    """Return a line about the policies that the spec names and that are not among `players`."""
    patterns = dict.fromkeys(pattern for _, pattern in spec.policy_patterns())
    if absent := [each for each in patterns if each != "*" and not matching(each, players)]:
        return [f"The spec names {', '.join(absent)}, which the game has not shown so far."]
    return []
