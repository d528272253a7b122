"""The `export` command, on copies of the stored runs."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import harness
from harness.exporting import contract
from tests.support import ROOT, fingerprint
from tests.support.unity import player, unity_spec

STORED = ROOT / "tests" / "stored_runs"


@pytest.fixture
def unity_run(tmp_path):
    """Return a copy of the stored Unity run, without its export."""
    skipped = shutil.ignore_patterns("exports")
    return shutil.copytree(STORED / "format-1-unity", tmp_path / "run", ignore=skipped)


def test_with_out_each_policy_is_exported_and_the_run_is_left_alone(cli, tmp_path):
    run = shutil.copytree(STORED / "format-1-phases" / "2-apart", tmp_path / "run")
    before = fingerprint(run)
    status, _, err = cli("export", run, "--out", "out")
    assert status == 0, err
    assert fingerprint(run) == before
    for name in ("agent_0", "agent_1"):
        session = onnxruntime.InferenceSession(tmp_path / "out" / f"{name}.onnx")
        seen = np.eye(session.get_inputs()[0].shape[1], dtype=np.float32)
        expected = harness.load_policy(run / "policies" / name).act(dict(enumerate(seen)), True)
        (actions,) = session.run(["greedy_action/choice"], {"observation": seen})
        assert actions.tolist() == [action["choice"] for action in expected.values()]


@pytest.mark.parametrize(
    ("flags", "name"), [([], "Duel.onnx"), (["--weights", "best"], "Duel.best.onnx")]
)
def test_a_unity_run_gives_a_unity_model(cli, unity_run, flags, name):
    status, out, err = cli("export", unity_run, *flags)
    assert status == 0, err
    assert out == f"{unity_run / 'exports' / name}\n"
    assert contract.breaches(onnx.load(unity_run / "exports" / name)) == []


def test_refusals(cli, unity_run, tmp_path):
    (unity_run / "policies" / "Duel" / "latest.safetensors").write_bytes(b"")
    for arguments, explanation in [
        ([tmp_path], "is not a run's folder"),
        ([unity_run, "--policy", "Dual"], "Did you mean 'Duel'"),
        ([unity_run], "is damaged"),
    ]:
        status, _, err = cli("export", *arguments)
        assert status == 2
        assert explanation in err


@pytest.mark.system
def test_the_command_writes_the_same_file_as_training(train, cli):
    result = train(spec=unity_spec(player("duel"), steps=200))
    written = result.exports["Duel"].read_bytes()
    result.exports["Duel"].unlink()
    assert cli("export", result.folder)[0] == 0
    assert result.exports["Duel"].read_bytes() == written
