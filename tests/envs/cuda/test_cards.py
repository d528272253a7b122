"""A GPU that cannot be used is refused, with the remedy."""

import importlib.metadata

import pytest
import torch

from envs.cuda.cards import problem_for_torch
from envs.cuda.launching import Gpu
from envs.errors import EnvSetupError
from tests.support.devices import DRIVER, emulated_gpu, needs_the_extra

pytestmark = needs_the_extra


def refusal(name="cuda", **card):
    with emulated_gpu(**card), pytest.raises(EnvSetupError) as raised:
        Gpu(name)
    return str(raised.value)


@pytest.mark.parametrize(
    ("is_built", "remedy"), [(False, "install one that has"), (True, "driver 580.*CUDA 12.6 build")]
)
def test_without_a_gpu_the_build_or_the_driver_is_named(monkeypatch, is_built, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    with pytest.raises(EnvSetupError, match=f"{remedy}.*set the device to cpu"):
        Gpu("cuda")


def test_a_card_that_is_too_old_for_torch_gets_the_older_build():
    assert "too old for this build of torch. Install torch's CUDA 12.6" in refusal(major=7, minor=0)


def test_with_that_build_an_old_card_suits_torch_but_not_the_games():
    with emulated_gpu(major=7, minor=0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_50", "sm_90"])
        assert problem_for_torch() is None
        with pytest.raises(EnvSetupError, match="from Turing on"):
            Gpu("cuda")


def test_an_old_driver_is_named(monkeypatch):
    monkeypatch.setattr(DRIVER, "version", 12040)
    assert "driver 580 or newer, for CUDA 13. This one is for CUDA 12" in refusal()


def test_a_missing_or_other_extra_gets_the_command(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.31.0")
    assert 'at 0.31.0, and not at 0.30.4. In the checkout, run: pip install ".[gpu]"' in refusal()
    monkeypatch.undo()
    monkeypatch.setattr("envs.cuda.cubins.COMPILERS", ["no-such-compiler"])
    assert "no-such-compiler is not installed. In the checkout" in refusal()


@pytest.mark.parametrize(
    ("name", "words"),
    [("gpu", "auto, cpu, cuda or cuda:N"), ("mps", "not 'mps'"), ("cuda:1", "no GPU 1")],
)
def test_a_wrong_device_is_explained(name, words):
    assert words in refusal(name)
