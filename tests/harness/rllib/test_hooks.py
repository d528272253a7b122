"""The hooks that our own loop fires in the trainer, and what each kind of hook costs."""

import functools

import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from harness.planning import planner
from harness.planning.checks import user_code
from tests.support import QUICK, ROOT, lines, phases_of, plan_of

PROJECT, HERE = "tests.rllib_project", "tests.harness.rllib.test_hooks"


def hooks(file):
    return {"name": f"{PROJECT}:Hooks", "args": {"file": str(file)}}


class InTrainer(RLlibCallback):
    def on_evaluate_end(self, **kwargs):
        pass

    on_checkpoint_loaded = on_train_result = on_env_runners_recreated = on_evaluate_end
    on_episode_ended = on_evaluate_end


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
        *("on_evaluate_end", "on_env_runners_recreated", "on_episode_ended")
    }


class Given(RLlibCallback):
    """Tests give it its hook."""


@pytest.mark.parametrize("hook", [name for name in vars(RLlibCallback) if name.startswith("on_")])
def test_each_of_rllibs_hooks_is_documented_or_warned_of(hook, monkeypatch):
    monkeypatch.setattr(Given, hook, lambda self, **kwargs: None)
    rows = [
        row for row in (ROOT / "docs/extending.md").read_text().split("\n") if row[:5] == "| `on"
    ]
    is_documented = any(f"`{hook}`" in row.split("|")[1] for row in rows)
    warnings = user_code.warnings_about(plan_of({"callbacks": f"{HERE}:Given"}))
    assert any(f"has {hook}, which is never called. " in each for each in warnings) != is_documented


def wrapped(hook):
    return functools.wraps(hook)(lambda *arguments, **keywords: hook(*arguments, **keywords))


@pytest.mark.parametrize(
    ("hook", "is_together"),
    [
        (lambda self, *, episode, env, env_index, **kwargs: episode.get_return(), True),
        (lambda self, *, env, **kwargs: env.render(), False),
        (lambda self, *, env, **kwargs: lambda: env, False),
        (lambda self, **others: others["env"], False),
        (lambda self, *, env, **kwargs: locals(), False),
        (wrapped(lambda self, *, env, **kwargs: env), False),
        (functools.partialmethod(lambda self, unused, *, env, **kwargs: env, 1), False),
    ],
)
def test_only_a_hook_that_may_use_its_env_parts_the_games(hook, is_together, monkeypatch):
    monkeypatch.setattr(Given, "on_episode_step", hook)
    assert plan_of({"env": "coins", "callbacks": f"{HERE}:Given"}).path.arrays == is_together


class Totals(RLlibCallback):
    def on_episode_start(self, *, episode, **kwargs):
        episode.custom_data["steps"] = 0

    def on_episode_step(self, *, episode, **kwargs):
        episode.custom_data["steps"] += 1

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        logp = episode.agent_episodes["player_0"].get_extra_model_outputs("action_logp")
        metrics_logger.log_value("steps", episode.custom_data["steps"], reduce="min")
        metrics_logger.log_value("unknown", int(np.isnan(logp).sum()), reduce="max")


def test_a_resume_shows_hooks_the_whole_of_the_episodes_that_it_goes_on_with(train):
    settings = {"env": {"substrate": "coins", "max_length": 80}, "callbacks": f"{HERE}:Totals"}
    run = train(settings | {"resources.envs_per_runner": 2, "stop.env_steps": 100}).folder
    train({"stop.env_steps": 200}, None, resume=run)
    assert lines(run)[-1]["custom"] == {"steps": 80, "unknown": 50}


def test_hooks_in_the_trainer_leave_the_games_and_the_learner_as_they_are():
    plain, watched = (plan_of({"env": "coins", "callbacks": e}) for e in ([], f"{HERE}:InTrainer"))
    assert (watched.path, watched.spec.resources) == (plain.path, plain.spec.resources)


def test_a_hook_on_an_episodes_start_does_not_have_its_steps_kept(train, monkeypatch):
    monkeypatch.delattr(MultiAgentEpisode, "add_env_step")
    assert lines(train({"callbacks": f"{HERE}:Starts"}).folder)[-1]["custom"] == {"agents": 2}
