"""Users' batches, Gymnasium's vector environments and VMAS play on the array path."""

from collections import Counter

import av
import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

from envs.custom import make_batch
from harness.errors import InputError
from harness.planning.planner import make_plan, warnings_about
from harness.rollout.adapters.kind import kind_of
from tests.batched_games import (
    afar,  # noqa: F401
    require_simulator,
)
from tests.support import lines, phases_of, plan_of, same_arrays, stored_episodes, summary, weights
from tests.support.rollouts import start_runner


def batch(name, games=6, **args):
    env = {"factory": f"tests.batched_games:{name}", "args": args}
    return {"env": env, "resources.envs_per_runner": games}


def evaluate(cli, run, *flags):
    status, _, errors = cli("evaluate", run, *flags, "--num-workers=0")
    assert status == 0, errors


def sequences_of(fragment):
    """Yield each sequence's observations, actions, rewards, and whether it has terminated."""
    cuts = fragment.row_counts.cumsum()[:-1]
    columns = fragment.inputs["observation"], fragment.steps["action"], fragment.steps["reward"]
    flags = fragment.sequences["terminated"], fragment.sequences["is_open"]
    yield from zip(*(np.split(each, cuts) for each in columns), *flags, strict=True)


CLOCKS = {
    "numpy": batch("Clocks"),
    "torch": batch("Clocks", in_torch=True),
    **{mode: batch("vector_clocks", mode=mode) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")},
    **{
        f"{mode} in torch": batch("vector_clocks", mode=mode, in_torch=True)
        for mode in ("SAME_STEP", "DISABLED")
    },
}


@pytest.mark.usefixtures("afar")
@pytest.mark.parametrize("form", CLOCKS)
def test_every_step_is_stored_once_with_its_reward_and_the_last_observation(form):
    runner = start_runner(CLOCKS[form])
    assert runner.plan.path.arrays
    players, ended = len(runner.plan.assignment), 0
    for _ in range(2):
        rollout = runner.roll_out(50)
        fragment = rollout.fragments["shared"]
        assert 50 <= rollout.env_steps < 56
        assert fragment.agent_steps == players * rollout.env_steps
        for seen, actions, rewards, terminated, is_open in sequences_of(fragment):
            game = seen[0, 0]
            assert (seen[:, :2] == seen[0, :2]).all() and (np.diff(seen[:, 2]) == 1).all()
            assert (rewards[:-1] == actions[:-1, 0] + 1).all()
            assert (seen[-1, 2] == 3 + game % 3) != is_open
            assert terminated == (not is_open and game % 2 == 0)
            ended += not is_open
        assert {each["length"] for each in rollout.episodes} == {3, 4, 5}
    assert ended >= 16 * players


@pytest.mark.usefixtures("afar")
def test_a_batch_on_another_device_trains_resumes_and_is_evaluated_as_one_in_numpy(train, cli):
    settings = {"algorithm.name": "mappo", "algorithm.global_state": True}
    expected = train(CLOCKS["numpy"] | settings).folder
    run = train(CLOCKS["torch"] | settings | {"stop.iterations": 1}).folder
    train({"stop.iterations": None}, None, resume=run)
    assert same_arrays(weights(expected, "shared"), weights(run, "shared"))
    evaluate(cli, run, "--episodes=3")


@pytest.mark.usefixtures("afar")
@pytest.mark.parametrize(
    ("settings", "place", "warning"),
    [
        (CLOCKS["numpy"] | {"resources.gpus": 1}, "the CPU, because their batch has no", None),
        (CLOCKS["torch"] | {"resources.gpus": 1, "resources.runners": 0}, "cuda:0, and each", None),
        (CLOCKS["torch"] | {"resources.gpus": 1, "resources.runners": 2}, "cuda:0", "runners: 0"),
        (CLOCKS["torch"] | {"env.parameters.wind": 1}, "cuda:0", "Add --num-gpus 1"),
    ],
)
def test_the_plan_says_where_a_batch_plays(settings, place, warning):
    plan = plan_of(settings)
    (reason,) = (each for each in plan.path.reasons if each.startswith("The games play on"))
    assert reason.startswith(f"The games play on {place}")
    warnings = kind_of(plan.spec.env).warnings(plan)
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_a_game_that_has_ended_gives_the_critic_its_last_global_state():
    settings = batch("Clocks") | {"algorithm.name": "mappo", "algorithm.global_state": True}
    fragment = start_runner(settings).roll_out(60).fragments["shared"]
    assert (fragment.steps["global_state"][:, 0] == fragment.inputs["observation"][:, 2]).all()


def test_events_are_counted_and_a_shaping_function_sees_each_game(train):
    shaping = {"shaping.function": f"{__name__}:pay_the_time", "shaping.bonuses.pushed": 1}
    for episode in lines(train(batch("Clocks") | shaping).folder, "episodes.jsonl"):
        for agent in episode["agents"].values():
            times = sum(range(episode["length"] + 1))
            assert agent["behaviour"] == {"pushed": agent["return"]}
            assert agent["shaped_return"] == 2 * agent["return"] + times


def pay_the_time(rewards, observations, infos):
    return {agent: reward + observations[agent][2] for agent, reward in rewards.items()}


@pytest.mark.learning
def test_agents_with_their_own_spaces_learn_and_are_evaluated(train, cli):
    """The game refuses a masked action, also in an evaluation's games that have ended."""
    settings = {"policies.sharing": "independent", "algorithm.gamma": 0, "network.normalize": True}
    run = train(batch("Unlike", games=10) | settings | {"stop.env_steps": 3000}).folder
    evaluate(cli, run, "--episodes=20", "--greedy")
    episodes = stored_episodes(run)
    assert len(episodes) == 20 and {each["length"] for each in episodes} == {4, 5}
    assert all(each["agents"]["namer"]["return"] == each["length"] for each in episodes)
    # The best aim that ignores the observation earns 0.5.
    assert np.mean([each["agents"]["aimer"]["return"] / each["length"] for each in episodes]) > 0.65


def test_two_sides_swap_seats_from_each_game_of_a_batch_to_the_next(train, cli):
    run = train(batch("Clocks")).folder
    evaluate(cli, run, "random", "--cross-play", "--episodes=10")
    first_seats = [next(iter(each["agents"].values()))["policy"] for each in stored_episodes(run)]
    # Each side also plays ten episodes against itself.
    assert sorted(Counter(first_seats).values()) == [15, 15]


def test_a_video_shows_one_episode_and_an_evaluation_can_cut_episodes_short(train, cli):
    run = train(batch("Clocks")).folder
    evaluate(cli, run, "--episodes=4", "--video", "--max-length=4", "--trajectories")
    ends = [(each["length"], "cut_short" in each) for each in stored_episodes(run)]
    assert ends == [(3, False), (3, False), (4, False), (4, True)]
    with av.open(str(next(run.rglob("*.mp4")))) as video:
        shades = [frame.to_ndarray(format="rgb24")[9, 9, 0] for frame in video.decode()]
    assert shades == pytest.approx([0, 60, 120, 120], abs=4)


@pytest.mark.parametrize("learners", [1, 2])
def test_a_batch_that_saves_itself_resumes_exactly(train, learners):
    settings = batch("Clocks", games=5) | {"resources.learners": learners, "network.lstm": 4}
    whole = train(settings, run_id="whole").folder
    train(settings | {"stop.iterations": 1}, run_id="parts")
    parts = train(settings | {"stop.iterations": None}, run_id="parts", resume=True).folder
    assert summary(parts)["env_steps"] == 300
    assert same_arrays(weights(whole, "shared"), weights(parts, "shared"))
    assert lines(whole, "episodes.jsonl") == lines(parts, "episodes.jsonl")


def test_one_that_cannot_begins_new_episodes(train):
    settings = batch("vector_clocks", games=5, mode="SAME_STEP")
    train(settings, run_id="run")
    resumed = train(settings | {"stop.env_steps": 400}, run_id="run", resume=True)
    assert summary(resumed.folder)["env_steps"] == 400


def test_a_batch_that_crashes_is_made_anew(train):
    run = train(batch("Clocks", games=5, crashes_at=40)).folder
    assert (summary(run)["status"], summary(run)["restarts"]) == ("finished", 1)


def test_the_number_of_games_follows_the_update_unless_the_spec_states_it():
    def games(args, **resources):
        settings = {"env": batch("Clocks")["env"] | {"args": args}, "resources": resources}
        settings |= {"algorithm.env_steps_per_update": 2560, "stop.env_steps": 10**6}
        (phase,) = phases_of(overrides=settings)
        plan = make_plan(phase, local=False, is_new=True)
        warned = any("env.args" in each for each in warnings_about(phase, plan, local=False))
        return plan.spec.resources.runner_processes, plan.spec.resources.envs_per_runner, warned

    assert games({}) == (0, 20, False)
    assert games({}, learners=2) == (0, 10, False)
    assert games({"games": 7}) == (0, 7, False)
    assert games({"games": 7}, envs_per_runner=9) == (0, 9, True)


class CountsEpisodes(RLlibCallback):
    def on_episode_end(self, *, episode, env, metrics_logger, **_):
        metrics_logger.log_value("seen_length", len(episode) * env.batch.games)


@pytest.mark.parametrize(
    "settings",
    [{"env.parameters.wind": 1}, {"callbacks": f"{__name__}:CountsEpisodes"}],
    ids=["parameters", "hook"],
)
def test_what_needs_each_game_by_itself_gets_batches_of_one(train, settings):
    run = train(batch("Clocks", games=2) | settings).folder
    assert {each["length"] for each in lines(run, "episodes.jsonl")} == {3}


def test_a_mask_in_a_vector_environments_infos_is_obeyed():
    plan = plan_of({"env": {"factory": "gymnasium:make_vec", "args": {"id": "Taxi-v3"}}})
    assert plan.policies["shared"].mask and "a batch of one" in plan.engine_note


def test_a_game_may_mean_something_else_by_games():
    assert not plan_of(batch("counts_rounds")).is_batch


@pytest.mark.parametrize(
    ("settings", "explanation"),
    [
        (batch("broken", field="rewards", how="swapped"), r"shape \(\d+, 2\), not \(2, \d+\)"),
        (batch("broken", field="observations", how="nan"), "step 1, there is NaN.* observations"),
        (batch("broken", field="final_observations", how="missing"), "step 3, a game has ended"),
        (batch("broken", field="events", how="missing"), "None as events"),
        (batch("Clocks", crashes_at=2), "step 2 raised OSError"),
        (batch("ignores_games"), "given games=1, but returned a batch of 4"),
        (batch("takes_no_games"), "needs a parameter `games`"),
    ],
)
def test_a_broken_batch_is_explained(settings, explanation):
    with pytest.raises(InputError, match=explanation):
        plan_of(settings)


@pytest.mark.parametrize(
    "args",
    [
        {"scenario": "navigation"},
        {"scenario": "simple_speaker_listener", "continuous_actions": False, "dict_spaces": True},
    ],
)
def test_vmas_is_truncated_at_its_limit_and_keeps_its_seed_beside_another(args, monkeypatch):
    require_simulator("vmas", monkeypatch)
    batches = [make_batch("vmas:make_env", args | {"max_steps": 2}, 3) for _ in range(2)]
    actions = [{(): np.zeros((3, *each.shape), each.dtype)} for each in batches[0].action_spaces]
    for each in batches:
        each.reset(5)
        assert not each.step(actions).starting.any()
    first, second = (each.step(actions) for each in batches)
    assert first.truncated.all() and first.starting.all() and not first.terminated.any()
    assert (first.observations[0][()] == second.observations[0][()]).all()
    assert (first.observations[1][()] != first.final_observations[1][()]).any()


def test_vmas_starts_only_the_game_that_has_ended(monkeypatch):
    require_simulator("vmas", monkeypatch)
    games = make_batch("vmas:make_env", {"scenario": "navigation", "max_steps": 9}, 3)
    games.reset(0)
    games.inner.steps[1] = 8
    step = games.step([{(): np.ones((3, 2), np.float32)}] * 4)
    has_changed = (step.observations[0][()] != step.final_observations[0][()]).any(1)
    assert has_changed.tolist() == step.truncated.tolist() == [False, True, False]
    assert games.inner.steps.tolist() == [1, 0, 1]


def test_vmas_trains_and_is_evaluated_with_its_wrapper_taken_off(train, cli, monkeypatch):
    require_simulator("vmas", monkeypatch)
    args = {"scenario": "simple_spread", "max_steps": 5, "num_envs": 20, "wrapper": "rllib"}
    run = train({"env": {"factory": "vmas:make_env", "args": args}, "algorithm.name": "mappo"})
    evaluate(cli, run.folder, "--episodes=3")
    episodes = [*lines(run.folder, "episodes.jsonl"), *stored_episodes(run.folder)]
    assert [(each["length"], each["truncated"]) for each in episodes] == [(5, True)] * 63
