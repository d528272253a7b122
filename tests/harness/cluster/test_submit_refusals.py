"""What is refused before a job is made or a cluster is joined. A small server stands in for Ray."""

import json

import pytest

from tests.support.servers import answering, free_port

TRAIN = ["--", "--exp", "quick.yaml", "--results-dir", "/shared"]
RUNTIME = ["--runtime-env", "given.yaml", *TRAIN]
OWN_SPEC = ["--", "--exp", "given.yaml", *TRAIN[3:]]
KEY = "Made-Up-7q1z"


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


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        *[(f"env_vars: {{{name}: {KEY}}}", RUNTIME) for name in ("HF_TOKEN", "AZURE_STORAGE_KEY")],
        (f"env_vars: {{DATABASE: 'postgres://me:{KEY}@host/db'}}", RUNTIME),
        (f"pip: ['git+https://me:{KEY}@host/private.git']", RUNTIME),
        (f"pip: {{packages: [a], pip_install_options: [-i, 'https://{KEY}@host']}}", RUNTIME),
        ("pip: needed.txt", RUNTIME),
        ("", ["--include", "needed.txt", *TRAIN]),
        ("", [*TRAIN, "--set", f"env.args.password={KEY}"]),
        ("", ["--", "--env", "game", *TRAIN[3:], "--env-args", "--token", KEY]),
        ("", ["--", "evaluate", "s", "--set", f"env.args={{api_key: {KEY}}}"]),
        (f"env: {{factory: 'a:b', args: {{api_key: {KEY}}}}}\nstop: {{env_steps: 9}}", OWN_SPEC),
        (f"behaviors: {{A: {{}}}}\nenv_settings: {{env_args: [--token, {KEY}]}}", OWN_SPEC),
        ("env: 'has_a_key:make'\nstop: {env_steps: 9}", OWN_SPEC),
    ],
)
def test_a_job_with_any_providers_key_is_refused(cli, tmp_path, text, arguments):
    (tmp_path / "given.yaml").write_text(text)
    (tmp_path / "needed.txt").write_text(f"--index-url https://me:{KEY}@host/simple")
    (tmp_path / "has_a_key.py").write_text(f"API_KEY = {KEY!r}")
    with dashboard_of("2.61.0") as url:
        status, output, errors = cli("submit", "--address", url, *arguments)
    assert status == 2, errors
    assert "anyone who lists" in errors and "nodes" in errors
    assert KEY not in output + errors


def test_joining_a_cluster_with_a_key_in_the_spec_is_refused(assert_refused):
    keyed = ["--set", f"description=https://me:{KEY}@host", "--address", f"127.0.0.1:{free_port()}"]
    assert_refused("anyone who lists", "train", "--exp", "quick.yaml", *keyed)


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
