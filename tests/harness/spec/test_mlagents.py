"""ML-Agents' trainer files, as the specs that they become."""

import copy
import re

import pytest
import yaml

from harness.errors import InputError
from harness.spec import resolving, sources
from harness.spec.draft import Setting
from harness.spec.mlagents import config
from tests.support.unity import unity_file


def read(experiment, *sets):
    """Return an experiment's spec and source, and check that the spec's YAML resolves to it."""
    settings = [Setting.parse(text) for text in sets]
    source = sources.find(experiment, settings)
    (phase,) = resolving.resolve(source, settings)
    again = resolving.resolve(sources.find(yaml.safe_load(resolving.to_yaml([phase]))))
    assert again[0].spec == phase.spec
    return phase.spec, source


def from_text(tmp_path, text, *sets):
    """Return what `read` does, for a file with this text."""
    (tmp_path / "config.yaml").write_text(text)
    return read(tmp_path / "config.yaml", *sets)


def test_3dball():
    spec, source = read(unity_file("configs/ppo_3DBall.yaml"))
    ppo = spec.algorithm
    network = spec.network
    assert spec.env.kind == "unity"
    assert spec.env.path is None
    assert spec.env.behaviours == ["3DBall"]
    assert ppo.agent_steps_per_update == 12000
    assert ppo.minibatch_size == 64
    assert ppo.epochs == 3
    assert ppo.gamma == 0.99
    assert ppo.gae_lambda == 0.99
    assert ppo.horizon == 1000
    halfway = {"learning_rate": 1.5e-4, "entropy": 0.000505, "clip": 0.15}
    assert ppo.schedules_at(env_steps=10**9, agent_steps=250_000) == pytest.approx(halfway)
    assert network.hidden == [128, 128]
    assert network.normalize is True
    assert network.lstm == 0
    assert spec.stop.budget_of("3DBall") == 500_000
    assert spec.stop.budgets() == {}
    assert source.notes == ["summary_freq has no effect: every update is reported."]


def test_samplers():
    spec, _ = read(unity_file("configs/ppo_3DBall_randomize.yaml"))
    ranges = {name: each.uniform for name, each in spec.env.parameters.items()}
    assert ranges == {"mass": (0.5, 10), "scale": (0.75, 3)}


def test_two_behaviours_with_a_curriculum_each():
    spec, _ = read(unity_file("configs/ppo_WallJump_curriculum.yaml"))
    for name, steps in [("BigWallJump", 20_000_000), ("SmallWallJump", 5_000_000)]:
        assert spec.stop.budget_of(name) == spec.algorithm_for(name).learning_rate.over == steps
    big, small = spec.curricula()["big_wall_height"], spec.curricula()["small_wall_height"]
    assert [lesson.until.progress for lesson in big[:-1]] == [0.1, 0.3, 0.5]
    assert big[1].parameters["big_wall_height"].uniform == (4, 7)
    assert big[-1].until is None
    assert small[0].until.policy == "SmallWallJump"
    assert small[0].until.min_episodes == 100
    assert [each.parameters["small_wall_height"].value for each in small] == [1.5, 2, 2.5, 4]


def test_sac():
    spec, source = read(unity_file("configs/sac_3DBall.yaml"))
    sac = spec.algorithm
    assert sac.name == "sac"
    assert sac.replay_size == 200_000
    assert sac.minibatch_size == 64
    assert sac.tau == 0.005
    assert sac.agent_steps_per_gradient == 10
    assert sac.temperature == 0.5
    assert sac.warmup == 64
    assert sac.schedules_at(0, 10**5) == {"learning_rate": 3e-4}
    assert len(source.notes) == 3
    assert read(unity_file("configs/sac_Hallway.yaml"))[0].network.lstm == 64


def test_poca_with_self_play():
    spec, _ = read(unity_file("configs/poca_SoccerTwos.yaml"))
    assert spec.algorithm.name == "poca"
    assert spec.shaping.sharing is None
    rules = spec.self_play
    assert rules.save_every == 50_000
    assert rules.team_change == 200_000
    assert rules.swap_every == 2000
    assert rules.window == 10
    assert rules.latest == 0.5
    assert rules.policies == ["SoccerTwos"]


def test_behaviours_with_different_trainers(tmp_path):
    text = "default_settings: {hyperparameters: {beta: 0.5, batch_size: 32}}\nbehaviors:\n"
    spec, _ = from_text(tmp_path, text + "  A: {trainer_type: sac}\n  B: {trainer_type: poca}")
    assert [spec.algorithm_for(name).name for name in "ABC"] == ["sac", "poca", "ppo"]
    assert spec.algorithm_for("A").minibatch_size == 32
    assert spec.algorithm_for("B").entropy.at(0) == 0.5
    with pytest.raises(InputError, match=r":1: behaviors.A.hyperparameters.beta: unknown key"):
        from_text(tmp_path, "behaviors: {A: {trainer_type: sac, hyperparameters: {beta: 1}}}")


def test_curiosity_gail_and_cloning(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    ppo = read(unity_file("configs/imitation_Pyramids.yaml"))[0].algorithm
    curiosity, gail = ppo.intrinsic_rewards
    assert (curiosity.weight.at(0), curiosity.gamma, curiosity.hidden) == (0.02, 0.99, [256, 256])
    assert (curiosity.limit, curiosity.normalize, curiosity.epochs) == (1, False, ppo.epochs)
    demo = tmp_path / "Project/Assets/ML-Agents/Examples/Pyramids/Demos/ExpertPyramid.demo"
    assert gail.demonstrations == ppo.cloning.demonstrations == str(demo)
    assert [ppo.cloning.learning_rate.at(0, steps) for steps in (0, 150_000)] == [0.5 * 3e-4, 0]


def test_a_file_without_extrinsic_learns_only_from_its_other_signals(tmp_path):
    text = "behaviors: {A: {reward_signals: {rnd: {}}}, B: }"
    spec, source = from_text(tmp_path, text)
    assert [spec.algorithm_for(name).reward_scale for name in "AB"] == [0, 1]
    assert [list(spec.algorithm_for(name).signals) for name in "AB"] == [["rnd"], []]
    assert "own reward is not learned from" in source.notes[0]
    spec, _ = from_text(tmp_path, f"default_settings: {{max_steps: 9}}\n{text}")
    assert spec.algorithm_for("A").reward_scale == 1


def test_a_behaviour_does_not_inherit_anothers_cloning(tmp_path):
    spec, _ = from_text(tmp_path, "behaviors: {A: {behavioral_cloning: {demo_path: a}}, B: }")
    assert [bool(spec.algorithm_for(name).cloning) for name in "AB"] == [True, False]


def test_the_old_forms_of_sac_and_self_play(tmp_path):
    text = """
default: {trainer: sac, num_update: 4, train_interval: 2, beta: 0.1}
Duel: {trainer: ppo, self_play: {play_against_current_self_ratio: 0.3}, tau: 0.1}
"""
    spec, source = from_text(tmp_path, text)
    assert spec.algorithm.agent_steps_per_gradient == 0.5
    assert spec.algorithm_for("Duel").entropy.at(0) == 0.1
    assert spec.self_play.latest == 0.3
    assert {"beta has no effect on sac.", "tau has no effect on ppo."} <= set(source.notes)


@pytest.mark.parametrize(
    "block",
    [
        "network_settings: {hiden_units: 5}",
        "network_settings: {memory: {hiden_units: 5}}",
        "reward_signals: {extrinsic: {}, rnd: {network_settings: {hiden_units: 5}}}",
        "self_play: {hiden_units: 5}",
    ],
)
def test_a_key_that_unitys_trainer_ignores_is_named_in_a_note(tmp_path, block):
    _, source = from_text(tmp_path, f"behaviors:\n  A:\n    {block}")
    assert re.search(
        r"config.yaml:3: \w+.hiden_units is unknown, so it has no effect", source.notes[0]
    )


def test_a_curriculums_wrong_behaviour_is_reported_once_under_its_own_key():
    lessons = [LESSONS[0] | {"completion_criteria": {"behavior": "a"}}] * 3
    with pytest.raises(InputError) as refusal:
        read(BASE | {"environment_parameters": {"x": {"curriculum": lessons}}})
    (line,) = str(refusal.value).splitlines()
    assert "x.curriculum.0.completion_criteria.behavior: no behaviour is 'a'" in line


def test_default_settings_fill_in_behaviours_and_train_any_other(tmp_path):
    spec, _ = from_text(
        tmp_path,
        """
default_settings:
  hyperparameters: {batch_size: 32, learning_rate_schedule: constant}
  network_settings: {memory: {memory_size: 64}}
  max_steps: 1.0e5
behaviors:
  Same:
  Other:
    hyperparameters: {learning_rate_schedule: linear}
    network_settings: {memory: null, vis_encode_type: resnet}
    max_steps: 7
""",
        "algorithm.gamma=0.5",
    )
    assert spec.env.behaviours == ["*"]
    assert list(spec.policies.overrides) == ["Other"]
    assert [spec.stop.budget_of(name) for name in ("Same", "Other", "Any")] == [10**5, 7, 10**5]
    assert [spec.network_for(name).lstm for name in ("Same", "Other", "Any")] == [32, 0, 32]
    other = spec.algorithm_for("Other")
    assert other.minibatch_size == 32
    assert other.gamma == 0.5
    assert other.schedules_at(0, 7) == {"learning_rate": 0, "entropy": 0.005, "clip": 0.2}
    assert spec.network_for("Other").conv[0].residual_blocks == 2


OLD = """
default:
    trainer: ppo
    batch_size: 1024
    beta: 5.0e-3
    max_steps: 5.0e4
    memory_size: 256
    sequence_length: 64
    use_recurrent: false
    use_curiosity: false
    curiosity_strength: 0.01
    hidden_units: 128
    reward_signals:
        extrinsic: {strength: 1.0, gamma: 0.99}
Hallway:
    use_recurrent: true
    sequence_length: 16
    batch_size: 128
    gamma: 0.9
Pyramids:
    use_curiosity: true
"""


def test_an_old_flat_file_is_converted(tmp_path):
    spec, source = from_text(tmp_path, OLD)
    assert "Up to ML-Agents 0.13 it counted the scene's steps" in source.notes[0]
    assert spec.algorithm_for("Pyramids").signals["curiosity"].weight.at(0) == 0.01
    assert not spec.algorithm_for("Hallway").signals
    network = spec.network_for("Hallway")
    ppo = spec.algorithm_for("Hallway")
    assert network.lstm == 128
    assert network.sequence_length == 16
    assert spec.network.lstm == 0
    assert ppo.minibatch_size == 128
    assert ppo.gamma == 0.9
    assert spec.algorithm.gamma == 0.99
    assert spec.stop.budget_of("Hallway") == 50_000
    _, source = from_text(tmp_path, OLD.replace("batch_size: 128", "batchsize: 128"))
    (note,) = [note for note in source.notes if "batchsize" in note]
    assert "config.yaml:18: batchsize is unknown" in note
    assert "batch_size" in note


def test_a_repeated_key_has_its_last_value_as_in_mlagents(tmp_path):
    spec, source = from_text(tmp_path, "behaviors:\n  A:\n    max_steps: 5\n    max_steps: 7")
    assert spec.stop.budget_of("A") == 7
    assert "already set on line 3. The last one counts" in source.notes[0]


def test_a_trainer_that_unity_removed_is_named(tmp_path):
    text = "default: {trainer: ppo}\nStudent: {trainer: imitation, brain_to_imitate: Teacher}"
    _, source = from_text(tmp_path, text)
    assert "The block Student has no effect" in source.notes[0]
    with pytest.raises(InputError, match="use ppo with behavioral_cloning"):
        from_text(tmp_path, text.replace("ppo", "offline_bc"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_on_windows(tmp_path, encoding):
    text = "behaviors:\r\n  Läufer:\r\n    max_steps: 5.0e5\r\n"
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    spec, _ = read(tmp_path / "config.yaml")
    assert spec.stop.budget_of("Läufer") == 500_000


def test_flat_blocks_under_behaviors_are_converted(tmp_path):
    spec, _ = from_text(tmp_path, "behaviors:\n  Ball: {trainer: ppo, num_epoch: 7}")
    assert spec.env.behaviours == ["Ball"]
    assert spec.algorithm.epochs == 7


LESSONS = [
    {
        "name": "easy",
        "value": {"sampler_type": "gaussian", "sampler_parameters": {"mean": 2, "st_dev": 1}},
        "completion_criteria": {"behavior": "A", "threshold": 0.5, "min_lesson_length": 9},
    },
    {
        "name": "hard",
        "value": {"sampler_type": "multirangeuniform", "sampler_parameters": {}},
    },
]
BASE = {
    "behaviors": {
        "A": {"network_settings": {"memory": {}}, "self_play": {}},
        "S": {"trainer_type": "sac"},
        "B": {
            "reward_signals": {"gail": {"demo_path": "a"}},
            "behavioral_cloning": {"demo_path": "a"},
        },
    },
    "environment_parameters": {"x": {"curriculum": LESSONS}},
}
CHANGES = {
    **dict.fromkeys(["learning_rate_schedule", "beta_schedule", "epsilon_schedule"], "constant"),
    **dict.fromkeys(
        ["lambd", "gamma", "threshold", "tau", "play_against_latest_model_ratio"], 0.25
    ),
    **dict.fromkeys(["buffer_size", "buffer_init_steps", "keep_checkpoints"], 400),
    **dict.fromkeys(["env_path", "run_id", "results_dir", "initialize_from"], "text"),
    "vis_encode_type": "nature_cnn",
    "goal_conditioning_type": "hyper",
    "device": "cuda",
    "measure": "progress",
    "behavior": "B",
    "framework": "pytorch",
    "no_graphics": True,
    "no_graphics_monitor": True,
}
SECTIONS = {
    "behaviors.A": config.Trainer,
    "behaviors.A.hyperparameters": config.Hyperparameters,
    "behaviors.S.hyperparameters": config.SacHyperparameters,
    "behaviors.A.self_play": config.SelfPlay,
    "behaviors.A.network_settings": config.Network,
    "behaviors.A.network_settings.memory": config.Memory,
    "behaviors.A.reward_signals.extrinsic": config.Extrinsic,
    "behaviors.B.reward_signals.gail": config.Gail,
    "behaviors.B.behavioral_cloning": config.Cloning,
    "environment_parameters.x.curriculum.0.completion_criteria": config.Criteria,
    "env_settings": config.EnvSettings,
    "engine_settings": config.EngineSettings,
    "checkpoint_settings": config.CheckpointSettings,
    "torch_settings": config.TorchSettings,
}
BLOCKS = {
    "behaviors.A": {
        "hyperparameters",
        "network_settings",
        "reward_signals",
        "trainer_type",
        "self_play",
        "behavioral_cloning",
    },
    "behaviors.B.reward_signals.gail": {"network_settings"},
}
BLOCKS["behaviors.A.network_settings"] = {"memory"}


@pytest.mark.parametrize("section", SECTIONS)
def test_no_key_is_dropped_silently(section):
    def outcome(*sets):
        spec, source = read(copy.deepcopy(BASE), *sets)
        return spec, source.notes, source.options

    unchanged = outcome()
    for key, field in SECTIONS[section].model_fields.items():
        if key not in BLOCKS.get(section, ()):
            value = CHANGES.get(key, True if field.annotation is bool else 4)
            value = "linear" if value == field.default == "constant" else value
            assert outcome(f"{section}.{key}={value}") != unchanged, key


def test_a_lesson_that_ends_on_reward_and_resets():
    criteria = "environment_parameters.x.curriculum.0.completion_criteria"
    easy, hard = read(BASE, f"{criteria}.require_reset=true")[0].curricula()["x"]
    target = easy.until.target
    assert target.at_least == 0.5
    assert target.over_episodes == 9
    assert target.policy == "A"
    assert easy.parameters["x"].gaussian == (2, 1)
    assert hard.parameters["x"].ranges == [(0, 1)]
    assert easy.reset is False
    assert hard.reset is True


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("behaviours: {A: {}}", ":1: behaviours: unknown key. Did you mean 'behaviors'"),
        ("behaviors:\n  A:\n    max_step: 5", ":3: .*Did you mean 'max_steps'"),
        ("behaviors: [A]", "behaviors: must be a mapping"),
        ("behaviors: {A: 3}", "behaviors.A: must be a mapping"),
        ("behaviors: {A: {hyperparameters: {beta: fast}}}", "beta: must be a finite number"),
        ("behaviors: {A: {network_settings: {memory: {memory_size: 7}}}}", "must be even"),
        ("behaviors: {A: {reward_signals: {gail: {}}}}", "gail.demo_path: is missing"),
        ("torch_settings: {device: 'cuda:1'}", "CUDA_VISIBLE_DEVICES=1"),
        ("default_settings: {hyperparameters: 3}\nbehaviors: {A: }", "must be a mapping"),
        ("behaviors: {A: }\nengine_settings:\n  width: wide", ":3: env.width: must be a whole"),
        (
            "environment_parameters:\n  x: {sampler_type: uniform, sampler_parameters: {mean: 1}}",
            ":2: environment_parameters.x: uniform takes max_value and min_value, not mean",
        ),
        (
            "environment_parameters: {x: {curriculum: [{name: a, value: 1}, {name: b, value: 2}]}}",
            "a needs completion_criteria",
        ),
    ],
)
def test_a_mistake_is_named_at_its_own_line(tmp_path, text, problem):
    with pytest.raises(InputError, match=problem):
        from_text(tmp_path, text)
