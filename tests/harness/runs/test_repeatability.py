"""With the defaults, a seed repeats a Melting Pot run: its episodes and its weights."""

import pytest

from tests.support import Command, lines, same_arrays, weights

pytestmark = pytest.mark.system

SHORT = {"stop.env_steps": 4096, "report": False}


def test_a_seed_repeats_clean_up_in_other_processes(tmp_path, train, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    flags = ["--exp", "clean_up", "--run-id", "ray", "--num-workers", 2]
    with Command(tmp_path, *flags, overrides=SHORT) as command:
        assert command.finish() == 0
    first = tmp_path / "results" / "clean_up" / "ray"
    again = train(spec=first / "spec.yaml").folder
    assert len(lines(first, "episodes.jsonl")) >= 2
    assert lines(first, "episodes.jsonl") == lines(again, "episodes.jsonl")
    assert same_arrays(weights(first), weights(again))

    for change in ({"seed": 1}, {"env.deterministic": False}):
        other = train(change, first / "spec.yaml").folder
        assert not same_arrays(weights(first), weights(other))
