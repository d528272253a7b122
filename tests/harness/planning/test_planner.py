import pytest

from harness.errors import InputError
from harness.planning.checks.names import shadowed_by_lessons
from harness.planning.planner import make_plan, warnings_about
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from tests.support import QUICK, game, phases_of, plan_of, spec_of

CLEAN_UP = {"env": "clean_up"}


@pytest.mark.parametrize(
    ("overrides", "explanation"),
    [
        (CLEAN_UP | {"shaping.bonuses.player_clean": 1}, "Did you mean 'player_cleaned'"),
        ({"stop.target": {"metric": "behaviour/score", "at_least": 1}}, "Did you mean 'scored'"),
        ({"stop.target": {"policy": "share", "at_least": 1}}, "Did you mean 'shared'"),
        ({"policies.sharing": {"agent_0": "a"}}, "no policy for agent_1"),
        ({"policies.sharing": {"*": "a", "agent_1": "b"}}, "Move it up"),
        ({"policies.sharing": {"agnet_0": "a", "*": "a"}}, "Did you mean 'agent_0'"),
        ({"policies.sharing": "by_team"}, "has no team"),
        ({"policies.frozen": "*"}, "freezes every policy"),
        ({"env": "mpe2.simple_adversary_v3:parallel_env"}, "have different spaces"),
        ({"network": "conv"}, "no observation is an image"),
        (CLEAN_UP | {"network": "deepmind"}, "env.downsample: false"),
        (CLEAN_UP | {"env.roles": ["default"] * 60}, "at most 15 players, not 60"),
        ({"env.parameters.length": 3}, "takes no parameters"),
        ({"env": "envs.probes:Memory", "env.parameters.lenght": 3}, "only parameter is length"),
        (CLEAN_UP | {"curriculum": [{"name": "a", "parameters": {"x": 1}}]}, "takes no parameters"),
        ({"env.args.colour": 1}, "unexpected keyword argument 'colour'"),
        ({"callbacks": "tests.games:Mixed"}, "subclass of RLlibCallback"),
        ({"resources.learners": 51}, "one row for each learner"),
        ({"resources.envs_per_runner": 51}, "at least 102"),
    ],
)
def test_refusals(overrides, explanation):
    with pytest.raises(InputError, match=explanation):
        plan_of(overrides)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (CLEAN_UP | {"stop.env_steps": 1999}, "too small for an episode to end"),
        (CLEAN_UP | {"stop": {"iterations": 3}}, "too small for an episode to end"),
        (CLEAN_UP | {"stop.env_steps": 10_000}, "will end, so the final return is over fewer"),
        ({"stop.target": {"at_least": 1, "over_episodes": 31}}, "holds at most 30"),
        ({"resources.runners": 5000, "algorithm.env_steps_per_update": 5000}, "runners share"),
        ({"resources": {"runners": 1, "learners": 2}}, "there are 2 and not 1"),
        ({"network.sequence_length": 4}, "no effect without network.lstm"),
        ({"callbacks": "tests.games:Clumsy"}, "on_evaluate_end, which is never called"),
    ],
)
def test_warnings(overrides, warning):
    (phase,), (plain,) = phases_of(QUICK, overrides), phases_of()
    assert warning in " ".join(warnings_about(phase, plan_of(overrides), local=False))
    assert not list(warnings_about(plain, plan_of(), local=True))


def test_self_play_can_be_switched_off_and_sac_says_what_it_ignores():
    (phase,) = phases_of(QUICK, {"self_play": False, "algorithm": "sac", "network.action_scale": 2})
    assert phase.spec.self_play is None
    warnings = warnings_about(phase, make_plan(phase, local=True), local=True)
    assert list(warnings) == ["network.action_scale has no effect with sac."]


@pytest.mark.parametrize(
    ("own", "lesson", "shadowed"),
    [
        ({"shaping.altruism": 0}, {"shaping": {"altruism": 1}}, "shaping.altruism"),
        ({"shaping.altruism": 1}, {"shaping": {"altruism": 1}}, None),
        ({"shaping.sharing": 1}, {"shaping": {"altruism": 1}}, None),
        ({"shaping.bonuses.zap": 1}, {"shaping": {"bonuses": {"zap": 2}}}, "shaping.bonuses.zap"),
        ({"shaping.bonuses.zap": 1}, {"shaping": {"bonuses": {"player_cleaned": 2}}}, None),
        ({"population.share": 0.5}, {"population": {"share": 0}}, "population.share"),
        ({}, {"population": {"share": 0}}, None),
        ({"env.parameters.size": 2}, {"parameters": {"size": 3}}, "env.parameters.size"),
    ],
)
def test_a_value_that_the_first_lesson_replaces_draws_a_warning(own, lesson, shadowed):
    def warnings(first, second):
        lessons = [{"name": "a", "until": {"progress": 0.5}, **first}, {"name": "b", **second}]
        keys = {"population.mix": {"idle": 1}, "curriculum": lessons}
        return [each.split()[0] for each in shadowed_by_lessons(spec_of(keys | own))]

    assert warnings(lesson, {}) == ([shadowed] if shadowed else [])
    assert not warnings({}, lesson)


def test_a_flag_that_an_override_shadows_draws_a_warning():
    spec = {**QUICK, "policies": {"overrides": {"shared": {"algorithm": {"gamma": 0.5}}}}}
    flags = [Setting.parse("algorithm.gamma=0.9"), Setting.parse("algorithm.epochs=7")]
    (phase,) = resolving.resolve(sources.find(spec), flags)
    own = phase.spec.algorithm_for("shared")
    assert (own.gamma, own.epochs, own.minibatch_size) == (0.5, 7, 50)
    (warning,) = warnings_about(phase, make_plan(phase, local=True), local=True)
    assert warning.startswith("algorithm.gamma does not reach shared")


def test_policies_by_role_by_team_and_by_mapping():
    def policies(overrides):
        return list(plan_of(overrides).assignment.values())

    roles = policies({"env": "allelopathic_harvest__open", "policies": "by_role"})
    assert roles == ["player_who_likes_red"] * 8 + ["player_who_likes_green"] * 8
    assert policies(game("Teams") | {"policies": "by_team"}) == ["red_1", "blue", "red_1"]
    mapping = {"policies.sharing": {"agent_1": "odd", "agent_*": "rest"}}
    assert policies(game("Teams") | mapping) == ["rest", "odd", "rest"]


def test_code_in_a_script_is_refused_unless_local():
    with pytest.raises(InputError, match="Move it into a module"):
        make_plan(phases_of(QUICK, {"env": "__main__:make"})[0], local=False)
