"""Checks `self_play` and `population` against the game's agents and teams."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from envs.errors import EnvSetupError
from harness.data.plan import Plan
from harness.metrics.env_settings import shown_preferences
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.criteria import ELO
from harness.spec.blocks.partners import LEARNER, PAST, PopulationSpec
from harness.spec.patterns import matching
from harness.spec.resolving import Phase


def problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for each setting that leaves self-play or a population nobody to play."""
    spec, population = plan.spec, plan.spec.population
    for key, statistic in spec.statistics().items():
        if statistic.metric == ELO and spec.self_play is None:
            yield phase.problem(f"{key}.metric", "only self-play gives a rating. Add `self_play`.")
    if population and not spec.inference and _has_no_learner(plan, population):
        yield phase.problem("population.mix", "leaves no slot to a learner. Give it a weight.")
    if spec.policies.pool and (spec.self_play or plan.has_late_spaces):
        what = "self_play" if spec.self_play else "a game that names its agents only as it runs"
        yield phase.problem("policies.pool", f"does not work with {what}. Leave it out.")
    if spec.self_play and population and population.has(PAST):
        text = "cannot be drawn in self_play, which has snapshots of its own. Leave one out."
        yield phase.problem(f"population.mix.{PAST}", text)
    yield from _share_problems(phase, plan)
    yield from _bot_problems(phase, plan)
    for name, guest in (population.scripts if population else {}).items():
        if problem := script_problem(str(guest.script), guest.args or {}, plan):
            yield phase.problem(f"population.guests.{name}", problem)
    if plan.has_late_spaces:
        if any(shown_preferences(spec, name) for name in ["", *spec.policies.overrides]):
            text = "this game's models take only sensors, so they cannot be shown a preference."
            yield phase.problem("network.preferences", f"{text} Set it to [] to draw them unseen.")
        return
    if len(_self_play_team_sizes(plan)) == 1:
        text = (
            "needs two sides: teams in the environment's `agent_teams`, or two agents without any."
        )
        yield phase.problem("self_play", text)
    if population:
        yield from _slot_problems(phase, plan, population)
    for name in set(spec.guest_names(plan.policies)) & plan.policies.keys():
        key = "population.mix" if population else "policies.sharing"
        yield phase.problem(key, f"'{name}' is the name of a guest and of a policy. Rename one.")


def warnings_about(plan: Plan) -> Iterator[str]:
    """Yield a warning if self-play never draws a snapshot."""
    if plan.spec.self_play and plan.spec.self_play.latest == 1:
        yield "With self_play.latest: 1, no snapshot ever plays, so ratings say nothing."


def script_problem(reference: str, args: Mapping[str, Any], plan: Plan) -> str | None:
    """Return why a scripted policy cannot be made, if it cannot."""
    from harness.policy.scripted import make_script  # It imports torch.

    try:
        make_script(reference, args, next(iter(plan.assignment), ""), np.random.default_rng(0))
    except EnvSetupError as error:
        return str(error)
    return None


def _share_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem for a lesson's share without a mix, and for a mix that is never drawn."""
    blocks = plan.spec.blocks("population")
    if blocks.get("population") is None:
        for key in filter(blocks.get, blocks):
            yield phase.problem(key, "has nobody to draw. Add `population.mix` at the top.")
    elif not any(value for each in blocks.values() for _, value in each.share.corners()):
        text = "is always 0, so the mix is never drawn. Raise it, here or in a lesson."
        yield phase.problem("population.share", text)


def _bot_problems(phase: Phase, plan: Plan) -> Iterator[str]:
    """Yield a problem if a scenario's bots, or the bots among the guests, cannot play."""
    kind, population = kind_of(plan.spec.env), plan.spec.population
    wanted = {"env.scenario": plan.bots}
    if population:
        slots = [each for each in plan.trained_agents if population.draws_for(str(each.agent))]
        for name, bot in population.bots.items():
            key = f"population.guests.{name}.bot"
            if problem := kind.bot_mismatch(bot, {str(each.role) for each in slots}):
                yield phase.problem(key, problem)
            else:
                wanted[key] = [bot]
    for key, bots in wanted.items():
        if bots and (problem := kind.why_no_bots(bots, "env.bots")):
            yield phase.problem(key, problem)


def _has_no_learner(plan: Plan, population: PopulationSpec) -> bool:
    if population.mix.get(LEARNER):
        return False
    # With late spaces, `min_learners` holds only for agents in groups, and the game may have none.
    has_no_minimum = plan.has_late_spaces or not population.min_learners
    slots = kind_of(plan.spec.env).slot_names(plan)
    return has_no_minimum and all(map(population.draws_for, slots))


def _self_play_team_sizes(plan: Plan) -> Counter[Hashable]:
    """Count the agents in self-play by team. An agent without a team is a team of one."""
    agents = [each.agent for each in plan.trained_agents if plan.spec.plays_itself(each.policy)]
    return Counter(plan.teams.get(agent, agent) for agent in agents)


def _slot_problems(phase: Phase, plan: Plan, population: PopulationSpec) -> Iterator[str]:
    agents = kind_of(plan.spec.env).slot_names(plan)
    for pattern in population.slots:
        if not matching(pattern, agents):
            text = f"'{pattern}' matches none of {', '.join(agents)}."
            yield phase.problem("population.slots", text)
    # Snapshots play the other teams in self-play, so guests fill only the learning team.
    team_sizes = _self_play_team_sizes(plan)
    open_slots = len(agents) - team_sizes.total() + max(team_sizes.values(), default=0)
    if population.min_learners >= open_slots:
        text = f"leaves none of the {open_slots} slots that it could fill to anyone else. Lower it."
        yield phase.problem("population.min_learners", text)
