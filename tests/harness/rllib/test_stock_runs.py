"""RLlib's own algorithms under our stop rules, statistics, checkpoints and evaluation."""

import json
import shutil
from pathlib import Path

import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

import harness
from envs.probes import Identity
from harness.rllib import stock
from tests.support import ROOT, last_checkpoint, lines, same_arrays, score, summary, weights
from tests.support.bots import real_bots
from tests.support.unity import player

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("private_ray")]
PROJECT = "tests.rllib_project"
IDENTITY = "envs.probes:Identity"


def spec(config="ppo", env_steps=300, env=IDENTITY, **args):
    return {
        "name": "quick",
        "env": env,
        "algorithm": {"name": "rllib", "config": f"{PROJECT}:{config}", "config_args": args},
        "stop": {"env_steps": env_steps},
        "report": False,
        "python_path": [str(ROOT)],
    }


def evaluated(cli, *arguments):
    status, out, errors = cli("evaluate", *arguments, "--local", "--json")
    assert status == 0, errors
    return json.loads(out)[0]


@pytest.mark.parametrize(
    ("config", "env_steps"), [("appo", 400), ("dqn", 200), ("example_algorithm", 300)]
)
def test_an_algorithm_learns_and_resumes(train, config, env_steps):
    first = train({}, spec(config, env_steps))
    result = train({"stop.env_steps": first.env_steps + 1}, None, resume=first.folder)
    assert result.env_steps > first.env_steps >= env_steps
    assert score(result.policies["shared"], IDENTITY, episodes=5) > 4.5  # At random, 2.5.


def test_rllibs_example_module_and_learner_remember(train):
    game = {"factory": "envs.probes:Memory", "args": {"length": 2}}
    result = train({}, spec("example_module_and_learner", 400, game))
    assert score(result.policies["shared"], game["factory"], episodes=10, length=2) == 1
    assert "mean_weight" in lines(result.folder)[-1]["policies"]["shared"]


def test_ppo_has_our_statistics_stop_rules_and_files(train, cli, tmp_path):
    target = {"metric": "return_per_capita", "at_least": 7, "policy": "agent_0"}
    overrides = {"policies": {"sharing": "independent", "frozen": "agent_1"}, "report": True}
    overrides |= {"stop.target": target, "checkpoints.every_env_steps": 100}
    overrides |= {
        "callbacks": {"name": f"{PROJECT}:Hooks", "args": {"file": str(tmp_path / "log")}}
    }
    overrides |= {"evaluation": {"every_env_steps": "1M", "episodes": 2}}
    result = train(overrides, spec(env_steps=2000, connector="filter"))

    assert result.stop_criterion == "target"
    logged, episodes = lines(result.folder), lines(result.folder, "episodes.jsonl")
    assert [line["env_steps"] for line in logged] == list(range(100, result.env_steps + 1, 100))
    assert [each["env_steps"] for each in episodes] == list(range(10, result.env_steps + 1, 10))
    assert len({each["seed"] for each in episodes}) == len(episodes)
    for agent in (agent for each in episodes for agent in each["agents"].values()):
        assert (agent["agent_steps"], agent["behaviour"].get("scored", 0)) == (10, agent["return"])
    last = logged[-1]
    assert last["policy_agent_steps"] == dict.fromkeys(["agent_0", "agent_1"], result.env_steps)
    assert ["policy_loss" in each for each in last["policies"].values()] == [True, False]
    (entry,) = last["evaluation"].values()
    assert last["custom"] == {"ends": 10, "seen": entry["focal_per_capita_return"]}
    assert (tmp_path / "log").read_text().split() == ["start", "end"]
    assert "rllib" in result.report.read_text()

    scores = evaluated(cli, result.folder, "--episodes", 3, "--greedy")["policies"]
    assert scores["agent_0"]["return_per_capita"] > 8 > scores["agent_1"]["return_per_capita"]
    status, _, errors = cli("export", result.folder)
    assert (status, "cannot be exported" in errors) == (2, True)
    kinds = {path.suffix for path in result.folder.rglob("*") if "logs" not in path.parts}
    assert not kinds & {".pkl", ".pt", ".pickle"}


def test_a_resume_keeps_the_optimiser_and_the_filter_and_takes_a_new_rate(train, tmp_path):
    def state_of(folder):
        return stock.from_array(last_checkpoint(folder).policies["shared"].user_state["rllib"])

    hooks = {"callbacks": {"name": f"{PROJECT}:Hooks", "args": {"file": str(tmp_path / "log")}}}
    run = train(hooks, spec(env_steps=200, connector="filter")).folder
    again = train(hooks, spec(env_steps=200, connector="filter")).folder
    assert same_arrays(before := weights(run), weights(again))

    train({"stop.env_steps": 300, "algorithm.config_args.lr": 0.0}, None, resume=run)
    after, state = weights(run), state_of(run)
    assert before.pop("connectors").tobytes() != after.pop("connectors").tobytes()
    assert same_arrays(before, after)
    (optimizer,) = state["learner_group"]["learner"]["optimizer"].values()
    steps = [int(each["step"]) for each in optimizer["state"]["state"].values()]
    (earlier,) = state_of(again)["learner_group"]["learner"]["optimizer"].values()
    assert steps[0] == 1.5 * earlier["state"]["state"][0]["step"]
    assert state["env_runner"]["num_env_steps_sampled_lifetime"] == 300
    filters = state["env_runner"]["env_to_module_connector"]["MeanStdFilter"]
    assert filters["agent_0"]["running_stats"][0]["num_pushes"] > 300
    assert (tmp_path / "log").read_text() == "loaded 1\n"
    assert len({each["id"] for each in lines(run, "episodes.jsonl")}) == 30
    with pytest.raises(harness.InputError, match="has other layers than the saved weights"):
        train({"stop.env_steps": 400, "algorithm.config_args.width": 8}, None, resume=run)

    started = train({}, spec(env_steps=100, connector="filter", lr=0.0), init_from=run)
    assert same_arrays(after, {k: v for k, v in weights(started.folder).items() if k in after})


def test_connectors_get_an_evaluations_rewards(train, cli, monkeypatch):
    from ray.rllib.connectors.env_to_module import PrevActionsPrevRewards

    result = train({}, spec(env_steps=100, connector="rewards"))
    returns, call = {}, PrevActionsPrevRewards.__call__

    def spy(self, *, episodes, **kwargs):
        returns.update({each.id_: (len(each), each.get_return()) for each in episodes})
        return call(self, episodes=episodes, **kwargs)

    monkeypatch.setattr(PrevActionsPrevRewards, "__call__", spy)
    mean = evaluated(cli, result.folder, "--episodes", 5)["focal_per_capita_return"]
    assert [length for length, _ in returns.values()] == [9] * 10
    assert max(0, mean - 1) < sum(total for _, total in returns.values()) / 10 <= mean
    with pytest.raises(harness.InputError, match="connectors take its rewards"):
        score(result.policies["shared"], IDENTITY)


def test_someone_elses_config_needs_trust(train, tmp_path, monkeypatch):
    copy = shutil.copytree(train({}, spec(env_steps=100)).folder, tmp_path / "theirs")
    monkeypatch.setenv("HARNESS_TRUST_DIR", str(tmp_path / "nothing trusted"))
    with pytest.raises(harness.InputError, match=f"(?s)neither made.*{PROJECT}:ppo"):
        harness.load_policy(copy / "policies" / "shared")
    with pytest.raises(harness.InputError, match="neither made"):
        train({"stop.env_steps": 200}, None, resume=copy)


def test_melting_pot_trains_and_is_scored_beside_bots(train, cli):
    game = {"substrate": "coins", "max_length": 50}
    result = train({}, spec(env_steps=100, env=game, connector="flatten"))
    assert [each["length"] for each in lines(result.folder, "episodes.jsonl")] == [50, 50]
    flags = ["--scenario", "coins_0", "--bots", real_bots(), "--episodes", 1, "--max-length", 20]
    assert evaluated(cli, result.folder, *flags)["length"] == 20


def test_its_policy_is_a_partner_in_training_and_in_an_evaluation(train, cli):
    partner = train({}, spec(env_steps=400, connector="rewards")).folder
    population = {
        "guests": {"stock": {"run": str(partner)}},
        "mix": {"stock": 1},
        "slots": "agent_1",
    }
    run = train({"population": population, "algorithm.name": "mappo"}).folder
    train({"stop.env_steps": 400}, None, resume=run)
    guests = [each["agents"]["agent_1"] for each in lines(run, "episodes.jsonl")]
    assert [each["policy"] for each in guests] == ["stock"] * 40
    assert sum(each["return"] for each in guests) / 40 > 4.5  # At random, 2.5.
    beside = evaluated(cli, run, "--with", partner, "--players", 1, "--episodes", 20)
    assert beside["background_per_capita_return"] > 4.5


def test_unity_has_an_episode_for_each_life_and_a_budget_for_each_policy(train, cli):
    overrides = {"stop": {"policy_agent_steps": 400}, "policies.sharing": "by_team"}
    result = train(overrides, spec(env=player("duel"), batch=20, connector="flatten"))
    assert (result.stop_criterion, len(result.policies), result.exports) == (
        "policy_agent_steps",
        2,
        {},
    )
    episodes = lines(result.folder, "episodes.jsonl")
    assert {len(each["agents"]) for each in episodes} == {1}
    assert {a["policy"] for each in episodes for a in each["agents"].values()} == set(
        result.policies
    )
    more = train(
        {"stop.policy_agent_steps": result.agent_steps // 2 + 1}, None, resume=result.folder
    )
    assert more.env_steps == result.env_steps + 20
    assert (
        evaluated(cli, result.folder, "--episodes", 2)["policies"].keys() == result.policies.keys()
    )


def test_a_sweep_varies_the_configs_arguments(train):
    sweep = {"parameters": {"algorithm.config_args.lr": [0.0, 0.02]}}
    result = train({"sweep": sweep}, spec(env_steps=200))
    assert "lr: 0.02" in (result.folder / "winner.yaml").read_text()


def test_runners_in_processes_get_the_users_classes_and_outlive_a_death(train, tmp_path):
    source = Path(ROOT, "tests", "rllib_project.py").read_text()
    (tmp_path / "beside_the_spec.py").write_text(source)
    callback = {"name": "beside_the_spec:DiesOnce", "args": {"file": str(tmp_path / "died")}}
    overrides = {"algorithm.config": "beside_the_spec:ppo", "python_path": [str(tmp_path)]}
    overrides |= {"resources.runners": 1, "resources.envs_per_runner": 2, "callbacks": callback}
    result = train(overrides, spec(env_steps=400, connector="filter"), local=False)
    assert [line["env_steps"] for line in lines(result.folder)] == [100, 200, 300, 400]
    assert summary(result.folder)["restarts"] == 1
    assert score(result.policies["shared"], IDENTITY, episodes=3) > 7


def test_stock_rllib_plays_and_trains_a_policy_of_ours(train):
    network = {"hidden": [16], "lstm": 8, "previous_action": True, "sequence_length": 5}
    result = train({"network": network, "algorithm.learning_rate": 0.02})
    policy = harness.load_policy(result.policies["shared"])
    module = policy.as_rl_module()
    config = PPOConfig().env_runners(num_env_runners=0).debugging(seed=0)
    config.environment(type("Game", (Identity,), {"__init__": lambda s, _: Identity.__init__(s)}))
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.rl_module(rl_module_spec=RLModuleSpec.from_module(module))
    config.training(train_batch_size_per_learner=50, minibatch_size=50, num_epochs=1)
    episodes = MultiAgentEnvRunner(config).sample(num_episodes=2, explore=False)
    for life in (life for each in episodes for life in each.agent_episodes.values()):
        policy.reset()
        ours = [policy.act({"a": seen}, greedy=True)["a"] for seen in life.get_observations()[:-1]]
        assert list(life.get_actions()) == ours
    learner = config.build_learner(env=Identity())
    episodes = MultiAgentEnvRunner(config).sample(num_timesteps=50)
    logged = learner.update(episodes=episodes, timesteps={})["shared"]
    # It computes what acted, as nothing has been learned yet.
    assert logged["mean_kl_loss"].peek() == pytest.approx(0, abs=1e-5)
    assert not same_arrays(learner.module["shared"].get_state(), module.get_state())
