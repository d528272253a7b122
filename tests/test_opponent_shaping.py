"""The study of opponent shaping, from the files and commands of its page."""

import runpy
import shlex
import sys

import pytest

from tests.support import ROOT
from tests.support.manual import examples, write_files

PAGE = ROOT / "docs" / "opponent-shaping.md"


@pytest.mark.learning
def test_aligned_agents_learn_to_reciprocate_where_ppo_defects(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.delitem(sys.modules, "dilemma", raising=False)
    write_files(PAGE)
    train, analyse = map(shlex.split, examples(PAGE, "sh")[0].splitlines())
    train[train.index("--seeds") + 1] = "1"
    status, _, errors = cli("train", *train[3:], "--set=stop.env_steps=70k", "--set=report=false")
    assert status == 0, errors
    ppo, aligned = (row for _, row in runpy.run_path(analyse[1])["runs"].iterrows())
    assert aligned["return_per_capita"] > ppo["return_per_capita"] + 3
    assert aligned["with cooperator"] - aligned["with defector"] > 0.3
    assert ppo["with cooperator"] - ppo["with defector"] < 0.15
