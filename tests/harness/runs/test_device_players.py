"""Bots, evaluations, tiles and logs of games on the device, or on a CPU in its place."""

import json

import numpy as np
import pytest
import torch

import harness
from envs.errors import EnvSetupError
from envs.meltingpot.bots import catalogue
from envs.meltingpot.bots.network import PREVIOUS_ACTION, BotNetwork, Layer
from envs.meltingpot.device.bots import DeviceBot
from envs.meltingpot.substrate import Substrate
from harness.algorithms.rewards import rare_colours
from harness.kernels import colours
from harness.policy.tiles import TiledImages
from tests.harness.runs.test_device_runs import gpu  # noqa: F401
from tests.harness.runs.test_exact_resume import BASE, assert_same, interrupted
from tests.support import lines, summary
from tests.support.devices import needs_the_extra
from tests.support.graphs import ON_A_GPU, Launcher, cpu_as_gpu, recording

pytestmark = needs_the_extra

SUBSTRATE, SCENARIO = "commons_harvest__open", "commons_harvest__open_0"


def made_up_bot(seed):
    """Return a small network whose logits lie so far apart that no draw changes its action."""
    rng = np.random.default_rng(seed)

    def layer(*shape, stride=1, gain=2):
        kernel = gain * rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
        return Layer(kernel.astype(np.float32), np.zeros(shape[-1], np.float32), stride)

    convolutions = [layer(8, 8, 3, 4, stride=8), layer(4, 4, 4, 2, stride=2)]
    torso, head = [layer(4 * 4 * 2 + 8 + 1, 16)], [layer(8, 16), layer(16, 8, gain=1e9)]
    appended = [PREVIOUS_ACTION, "READY_TO_SHOOT"]
    return BotNetwork(convolutions, appended, torso, layer(16 + 8, 4 * 8), head, None)


@pytest.fixture
def bots(tmp_path, monkeypatch):
    """Return a folder in which each of the substrate's bots is a made-up one."""
    own = [each.model for each in catalogue.all_bots().values() if each.substrate == SUBSTRATE]
    for model in own:
        (tmp_path / "bots" / model).mkdir(parents=True, exist_ok=True)
        (tmp_path / "bots" / model / "saved_model.pb").touch()
    networks = {model.name: made_up_bot(seed) for seed, model in enumerate(own)}
    monkeypatch.setattr(catalogue, "_network_in", lambda file, _: networks[file.parent.name])
    return str(tmp_path / "bots")


def test_an_evaluation_has_the_episodes_that_it_has_on_the_cpu(gpu, bots, train, cli):  # noqa: F811
    """Nobody draws an action. Elsewhere than on a CPU, rounding may still change one."""
    settings = {"env": {"substrate": SUBSTRATE}, "network.lstm": 8, "stop.env_steps": 130}
    run = train(settings, BASE).folder
    flags = ["--scenario", SCENARIO, "--bots", bots, "--greedy", "--episodes", 3, "--local"]
    found = []
    for gpus in (0, 1):
        earlier = set(run.glob("evaluations/*"))
        status, output, errors = cli(
            "evaluate", run, *flags, "--max-length", 30, "--num-gpus", gpus
        )
        assert status == 0 and "on the CPU" not in output, errors
        (folder,) = set(run.glob("evaluations/*")) - earlier
        found.append(lines(folder, "episodes.jsonl"))
    casts = [[[a["policy"] for a in e["agents"].values()] for e in own] for own in found]
    assert casts[0] == casts[1] and all(each["cut_short"] for each in found[1])
    assert gpu == "cuda" or found[0] == found[1]
    assert any(a["behaviour"] for each in found[1] for a in each["agents"].values() if "guest" in a)


def test_what_a_gpu_cannot_evaluate_plays_on_the_cpu_and_says_so(cli):
    flags = ["random", "--exp", "quick.yaml", "--episodes", 2, "--num-gpus", 1, "--json"]
    with cpu_as_gpu():
        status, output, errors = cli("evaluate", *flags)
    assert status == 0 and json.loads(output)[0]["episodes"] == 2
    assert "plays on the CPU, because only Melting Pot's compiled engine" in errors
    if not torch.cuda.is_available():
        status, _, errors = cli("evaluate", *flags)
        assert status == 2 and "leave out --num-gpus" in errors


def test_a_run_beside_bots_resumes_exactly(gpu, bots, train, monkeypatch, capsys):  # noqa: F811
    env = {"substrate": SUBSTRATE, "scenario": SCENARIO, "bots": bots, "max_length": 9}
    sizes = {"resources": {"runners": 1, "envs_per_runner": 2}, "algorithm.env_steps_per_update": 8}
    settings = {"env": env, "stop.env_steps": 40} | sizes | ON_A_GPU
    with recording():
        whole = train(settings, BASE, run_id="whole").folder
        assert_same(whole, interrupted(train, monkeypatch, settings, at=(2,)))
    assert "without a CUDA graph" not in capsys.readouterr().out
    assert summary(whole)["policies"]["background"]["length"] == 9


def test_a_bot_that_a_device_gets_wrong_is_refused_and_a_puppet_stays_on_the_cpu(monkeypatch):
    games = Launcher().games(Substrate(SUBSTRATE), 1, stacks=4)
    monkeypatch.setattr(torch.Tensor, "sigmoid", torch.Tensor.tanh)
    with pytest.raises(EnvSetupError, match="does not compute the bot odd as the CPU does"):
        DeviceBot("odd", made_up_bot(0), games)
    puppet = next(name for name, bot in catalogue.all_bots().items() if bot.make_puppeteer)
    assert "is a puppet" in catalogue.why_not_on_device([puppet], None, games.substrate)


def test_tiles_stay_right_when_their_table_begins_anew_and_a_lack_of_them_is_an_error():
    substrate = Substrate(SUBSTRATE, downsample=False).shortened(25)
    painted = Launcher().games(substrate, 2, stacks=2**12)
    actions = torch.randint(8, (60, 2, len(substrate.agents)))
    tiled, cramped = (Launcher().games(substrate, 2, stacks=size) for size in (2**12, 4))
    for games in (painted, tiled, cramped):
        games.reset(0)
    tiled.use_tiles()
    for step, row in enumerate(actions):
        painted.step(row), tiled.step(row)
        if step % 9 == 0:
            assert not tiled.make_room()
            tiled._tables.size.fill_(2**11)
            assert tiled.make_room() and tiled._tables.size < 2**11
        images = TiledImages(tiled.observations()["RGB"], tiled.tiles).compacted()
        assert torch.equal(images.pixels(), painted.observations()["RGB"])
    tiled.check()
    cramped.view_tiles()
    with pytest.raises(RuntimeError, match="more tiles"):
        cramped.check()


@pytest.mark.parametrize("pixels_per_part", [1, 50, 10**6])
def test_a_device_finds_the_rare_colours_that_the_cpu_does(monkeypatch, pixels_per_part):
    monkeypatch.setattr(rare_colours, "_PIXELS_PER_PART", pixels_per_part)
    images = 85 * np.random.randint(4, size=(40, 2, 3, 3)).astype(np.uint8)
    sequences = np.arange(5).repeat([1, 17, 2, 12, 8])
    on_device = torch.tensor(images, device="cuda" if torch.cuda.is_available() else "cpu")
    found, expected = (
        sorted(zip(*(each.tolist() for each in pairs), strict=True))
        for pairs in (
            rare_colours.first_sightings(on_device, sequences),
            colours.first_sightings(images, sequences),
        )
    )
    assert found == expected


def test_a_log_with_a_sample_of_the_episodes_says_so_and_changes_no_statistic(train, capsys):
    whole, sampled = (train({"log_episodes": limit}).folder for limit in (None, 4))
    assert capsys.readouterr().out.count("episodes.jsonl has only a sample") == 1
    every, kept = (lines(folder, "episodes.jsonl") for folder in (whole, sampled))
    numbers = [0, 1, 2, 3, 4, 6, 8, 12, 16]
    assert [each.pop("stands_for", 1) for each in kept[:9]] == [1, 1, 1, 1, 2, 2, 4, 4, 8]
    assert kept[:9] == [every[number] for number in numbers]
    results = harness.load_results(sampled)
    assert list(results.episodes["episode"][:9]) == numbers
    assert list(results.episodes["stands_for"][:9]) == [1, 1, 1, 1, 2, 2, 4, 4, 8]
    assert set(results.agents["stands_for"]) == set(results.episodes["stands_for"])
    for key in ("episodes", "return_per_capita", "return_episodes", "policies"):
        assert summary(whole)[key] == summary(sampled)[key]
