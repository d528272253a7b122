"""What is refused before a job is made or a cluster is joined. A small server stands in for Ray."""

import json

import pytest

from tests.support.servers import answering, free_port

TRAIN = ["--", "--exp", "quick.yaml", "--results-dir", "/shared"]


def dashboard_of(ray_version):
    """Return a context manager that serves a dashboard's version, and yields its URL."""
    return answering(lambda *_: (200, json.dumps({"ray_version": ray_version}).encode()))


@pytest.fixture
def assert_refused(cli, tmp_path):
    """Return a function that checks that a command is refused and writes no results."""

    def assert_refused(explanation, *command):
        status, _, errors = cli(*command)
        assert status == 2, errors
        assert explanation in errors
        assert not (tmp_path / "results").exists()

    return assert_refused


@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        (TRAIN[:3], "its results would go with it"),
        ([*TRAIN, "--set", "sto.x=1"], "Did you mean 'stop'"),
        ([*TRAIN, "--local"], "Drop --local"),
        (["--runtime-env", "env.yaml", *TRAIN], "anyone who lists"),
        (["--include", "gone", *TRAIN], "cannot be shipped"),
        ([], "Give either"),
    ],
)
def test_a_job_that_cannot_work_is_refused(assert_refused, tmp_path, arguments, explanation):
    (tmp_path / "env.yaml").write_text("env_vars: {WANDB_API_KEY: x}")
    with dashboard_of("2.61.0") as url:
        assert_refused(explanation, "submit", "--address", url, *arguments)


def test_a_wrong_address_is_refused_even_if_ray_address_is_right(assert_refused, monkeypatch):
    unused = f"127.0.0.1:{free_port()}"
    with dashboard_of("2.40.0") as old, dashboard_of("2.61.0") as url:
        monkeypatch.setenv("RAY_ADDRESS", url)
        for address, explanation in [
            (f"http://{unused}", "Failed to connect"),
            (old, "runs Ray 2.40.0"),
            (unused, "must be the cluster's dashboard"),
        ]:
            assert_refused(explanation, "submit", "--address", address, *TRAIN)
        for address, explanation in [(unused, "No Ray cluster answers"), (url, "harness submit")]:
            assert_refused(explanation, "train", "--exp", "quick.yaml", "--address", address)
