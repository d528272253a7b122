"""The hooks that our own loop fires in the trainer, and what each kind of hook costs."""

import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from harness.planning import planner
from tests.support import QUICK, lines, phases_of, plan_of

PROJECT, HERE = "tests.rllib_project", "tests.harness.rllib.test_hooks"


def hooks(file):
    return {"name": f"{PROJECT}:Hooks", "args": {"file": str(file)}}


class InTrainer(RLlibCallback):
    def on_evaluate_end(self, **kwargs):
        pass

    on_checkpoint_loaded = on_train_result = on_env_runners_recreated = on_evaluate_end
    on_learn_on_batch = on_evaluate_offline_end = on_evaluate_end


class Starts(RLlibCallback):
    def on_episode_start(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("agents", len(episode.get_observations(0)))


def test_evaluations_and_resumes_are_announced(train, tmp_path):
    evaluation = {"every_env_steps": 200, "episodes": 2}
    run = train({"callbacks": hooks(tmp_path / "log"), "evaluation": evaluation}).folder
    train({"stop.env_steps": 400}, None, resume=run)
    assert (tmp_path / "log").read_text() == "start\nend\n" * 2 + "loaded 1\nstart\nend\n"
    for line in lines(run)[1:]:
        (entry,) = line["evaluation"].values()
        assert line["custom"] == {"ends": 10, "seen": entry["focal_per_capita_return"]}


@pytest.mark.system
def test_a_replaced_runner_is_announced(train, tmp_path):
    dies = {"name": f"{PROJECT}:DiesOnce", "args": {"file": str(tmp_path / "died")}}
    train({"callbacks": [hooks(tmp_path / "log"), dies], "resources.runners": 1}, local=False)
    assert (tmp_path / "log").read_text() == "recreated [1] [1]\n"


def test_each_hook_that_is_never_called_is_named():
    phase = phases_of(QUICK, {"callbacks": f"{HERE}:InTrainer"})[0]
    warnings = planner.warnings_about(phase, planner.make_plan(phase, local=True), local=True)
    assert {each.split()[2].rstrip(",") for each in warnings if "is never called" in each} == {
        *("on_evaluate_end", "on_env_runners_recreated"),
        *("on_learn_on_batch", "on_evaluate_offline_end"),
    }


def test_hooks_in_the_trainer_leave_the_games_and_the_learner_as_they_are():
    plain, watched = (plan_of({"env": "coins", "callbacks": e}) for e in ([], f"{HERE}:InTrainer"))
    assert (watched.path, watched.spec.resources) == (plain.path, plain.spec.resources)


def test_a_hook_on_an_episodes_start_does_not_have_its_steps_kept(train, monkeypatch):
    monkeypatch.delattr(MultiAgentEpisode, "add_env_step")
    assert lines(train({"callbacks": f"{HERE}:Starts"}).folder)[-1]["custom"] == {"agents": 2}
