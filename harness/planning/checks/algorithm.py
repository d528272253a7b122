"""Combinations of methods that cannot work, and settings that would have no effect."""

import inspect
from collections import Counter
from collections.abc import Iterator

from envs.errors import EnvSetupError
from envs.references import resolve
from harness.data.plan import Plan
from harness.rollout.adapters.kind import kind_of
from harness.spec.algorithm import RUN_WIDE_KEYS
from harness.spec.algorithms import foreign_keys
from harness.spec.criteria import ELO
from harness.spec.network import NetworkSpec
from harness.spec.partners import LEARNER
from harness.spec.patterns import matching
from harness.spec.resolving import Phase


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    yield from _algorithm_problems(phase, plan)
    yield from _own_code_problems(phase, plan)
    yield from _partner_problems(phase, plan)


def warnings_about(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    for key, algorithm in spec.blocks("algorithm").items():
        given = phase.draft.get(*key.split("."))
        unused = foreign_keys(algorithm.name) & set(given if isinstance(given, dict) else ())
        if unused := {name for name in unused if given[name] is not None}:
            names = ", ".join(sorted(unused))
            yield f"{key}: {algorithm.name} has no {names}, so that has no effect."
        usual = NetworkSpec(kind=spec.network.kind)
        for name in algorithm.needs.fixed_network:
            if getattr(spec.network, name) != getattr(usual, name):
                yield f"network.{name} has no effect with {algorithm.name}."
    if spec.self_play and spec.self_play.latest == 1:
        yield "With self_play.latest: 1, no snapshot ever plays, so ratings say nothing."


def _algorithm_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    for pattern, own in spec.policies.overrides.items():
        for key in RUN_WIDE_KEYS if own.algorithm else ():
            if getattr(own.algorithm, key) != getattr(spec.algorithm, key):
                text = f"is the same for every policy. Set algorithm.{key} instead."
                yield phase.problem(f"policies.overrides.{pattern}.algorithm.{key}", text)
    # The empty name matches no override but "*".
    for name in list(plan.policies) or [*spec.policies.overrides, ""]:
        algorithm = spec.algorithm_for(name)
        if not algorithm.needs.supports_lstm and spec.network_for(name).lstm:
            text = f"{algorithm.name} learns from single steps, so it cannot train an LSTM."
            yield phase.problem("network", f"{text} Set lstm to 0, or use ppo.")
        if problem := name in plan.policies and plan.policies[name].action_mismatch(algorithm.name):
            yield phase.problem("algorithm", f"policy {name}: {problem}")
        if algorithm.needs.joint_loss and plan.has_late_spaces:
            text = f"{algorithm.name} must know all its policies before training, but this game"
            yield phase.problem("algorithm", f"{text} shows them only as it runs. Choose another.")
        if algorithm.needs.global_state and plan.global_state_shape is None:
            yield phase.problem(
                "algorithm",
                f"{algorithm.name} needs a global state, but this environment has none. A custom "
                "one gives it with `state()` and `state_space`, as in PettingZoo.",
            )
    joint: dict[str, str] = {}
    for name in plan.policies:
        algorithm = spec.algorithm_for(name)
        first = joint.setdefault(algorithm.name, name)
        if algorithm.needs.joint_loss and algorithm != spec.algorithm_for(first):
            text = f"{algorithm.name} trains {first} and {name} with one loss, so they need"
            yield phase.problem("policies.overrides", f"{text} the same algorithm settings.")


def _own_code_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    named = {f"{key}.encoder": own.encoder for key, own in spec.blocks("network").items()}
    named |= {f"{key}.function": own.function for key, own in spec.blocks("shaping").items()}
    for key, reference in named.items():
        try:
            if reference and not callable(found := resolve(reference)):
                raise EnvSetupError(f"'{reference}' must be a function or a class.")
            if reference and key.endswith("function") and inspect.isfunction(found):
                inspect.signature(found).bind({}, {}, {})
        except EnvSetupError as error:
            yield phase.problem(key, str(error))
            return
        except TypeError:
            yield phase.problem(key, f"'{reference}' must take (rewards, observations, infos).")
    for description in plan.policies.values():
        if description.network.encoder:
            from harness.policy.own_encoder import OwnEncoder

            OwnEncoder(description)  # It explains its own failures.


def _partner_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    spec = plan.spec
    for key, statistic in spec.statistics().items():
        if statistic.metric == ELO and spec.self_play is None:
            yield phase.problem(f"{key}.metric", "only self-play gives a rating. Add `self_play`.")
    if (population := spec.population) and not population.mix.get(LEARNER) and not spec.inference:
        agents = kind_of(spec.env).slot_names(plan)
        is_kept_out = plan.has_late_spaces or not population.min_learners
        if is_kept_out and all(map(population.draws_for, agents)):
            yield phase.problem("population.mix", "leaves no slot to a learner. Give it a weight.")
    if plan.has_late_spaces:
        return
    rivals = [agent for agent, policy in plan.assignment.items() if spec.plays_itself(policy)]
    if rivals and len({plan.teams.get(agent, agent) for agent in rivals}) < 2:
        text = (
            "needs two sides: teams in the environment's `agent_teams`, or two agents without any."
        )
        yield phase.problem("self_play", text)
    agents = list(map(str, plan.assignment))
    for pattern in spec.population.slots if spec.population else ():
        if not matching(pattern, agents):
            yield phase.problem(
                "population.slots", f"'{pattern}' matches none of {', '.join(agents)}."
            )
    # The other sides in self-play are its snapshots, so guests fill only the learning team.
    sides = Counter(plan.teams.get(agent, agent) for agent in rivals)
    open_slots = len(agents) - len(rivals) + max(sides.values(), default=0)
    if population and population.min_learners >= open_slots:
        text = f"leaves none of the {open_slots} slots that it could fill to anyone else. Lower it."
        yield phase.problem("population.min_learners", text)
    for name in set(spec.guest_names(plan.policies)) & plan.policies.keys():
        yield phase.problem("population.mix", f"'{name}' is also a policy's name. Rename one.")
