"""The files in `scripts/cluster`. `scripts/faults/schedulers.py` runs two of them for real."""

import os
import re
import shlex
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from envs.errors import EnvSetupError
from envs.meltingpot import imports
from harness.commands.train import request_of
from harness.commands.train_flags import parse_flags
from harness.runs.setup.preparing import prepare
from harness.runs.setup.request import Request
from tests.support import ROOT, wait_until

SCRIPTS = ROOT / "scripts" / "cluster"
# From KubeRay's repository, where it is in ray-operator/config/crd/bases.
KUBERAY = Path(os.environ.get("KUBERAY_SCHEMA", ""))
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then echo a; echo b; else echo "scontrol $*" >> calls; fi',
    "srun": 'echo "srun $* $RAY_AUTH_MODE" >> calls',
    "ray": "true",
    "squeue": "echo slurm.sbatch",
    "python": """[ "$1" = -c ] && echo 10.0.0.1 && exit; trap 'sleep 0.5; exit 143' TERM
echo "$HARNESS_SUBMITTED_AS" > again; echo "python $*" >> calls; while true; do sleep 0.1; done""",
}


def test_the_ray_job_is_a_valid_command_that_fits_its_cluster():
    job = yaml.safe_load((SCRIPTS / "rayjob.yaml").read_text())["spec"]
    arguments = shlex.split(job["entrypoint"])[3:]
    request = request_of(parse_flags(arguments), arguments)
    spec = prepare(Request(request.experiment, request.settings), locks=None).phases[0].spec
    (workers,) = job["rayClusterSpec"]["workerGroupSpecs"]
    cores = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["cpu"])
    assert spec.seeds * len(spec.resources.bundles()) <= cores * workers["maxReplicas"]
    assert job["rayClusterSpec"]["rayVersion"] == metadata.version("ray")


def test_the_ray_jobs_pods_are_given_a_token():
    """Ray's head does not start without one, and KubeRay makes one only when asked."""
    job = yaml.safe_load((SCRIPTS / "rayjob.yaml").read_text())["spec"]
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}


@pytest.mark.skipif(not KUBERAY.is_file(), reason="KUBERAY_SCHEMA does not name KubeRay's schema")
def test_the_ray_job_fits_kuberays_schema():
    import jsonschema

    def strict(schema):
        """As kubectl does, refuse the keys that the schema does not list."""
        for inner in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
            strict(inner)
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        return schema

    job = yaml.safe_load((SCRIPTS / "rayjob.yaml").read_text())
    definition = yaml.load(KUBERAY.read_text(), yaml.CSafeLoader)["spec"]
    versions = {f"{definition['group']}/{each['name']}": each for each in definition["versions"]}
    schema = strict(versions[job["apiVersion"]]["schema"]["openAPIV3Schema"])
    validator = jsonschema.Draft4Validator(schema)
    assert job["kind"] == definition["names"]["kind"]
    assert [error.message for error in validator.iter_errors(job)] == []
    job["spec"]["rayClusterSpec"]["authOption"] = {}
    assert not validator.is_valid(job)


def test_the_image_has_the_lua_engine_installed(cli, monkeypatch):
    """Its last command must ask for that engine, which the compiled one would not."""

    def refuse():
        raise EnvSetupError("The Lua engine is asked for.")

    monkeypatch.setattr(imports, "import_dmlab2d", refuse)
    command = re.findall(
        r"^RUN python -m harness.(.*) >", (SCRIPTS / "Dockerfile").read_text(), re.M
    )
    assert "The Lua engine is asked for" in cli(*shlex.split(command[-1]))[2]


def test_the_image_copies_all_that_the_wheel_is_built_from():
    copied = re.findall(r"^COPY (.*) \S+$", (SCRIPTS / "Dockerfile").read_text(), re.MULTILINE)
    names = set(" ".join(copied).split())
    assert all((ROOT / name).exists() for name in names)
    assert names >= {"pyproject.toml", "README.md", "envs", "harness", "experiments"}


@pytest.mark.system
@pytest.mark.parametrize(("given", "run_id"), [("--exp=coins", "slurm-7"), ("--resume=run", None)])
def test_the_slurm_script_saves_the_run_and_requeues_when_time_is_short(tmp_path, given, run_id):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4"}
    variables = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    calls = tmp_path / "calls"
    command = ["bash", SCRIPTS / "slurm.sbatch", given]
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as script:
        wait_until(lambda: calls.exists() and calls.read_text().count("\n") == 3)
        script.send_signal(signal.SIGUSR1)
    *started, last = calls.read_text().splitlines()
    assert script.returncode == 143
    assert last == "scontrol requeue 7"
    (flags,) = [line.split()[3:] for line in started if line.startswith("python")]
    request = request_of(parse_flags(flags), flags)
    assert (request.address, request.run_id) == ("10.0.0.1:20007", run_id)
    assert (tmp_path / "again").read_text() == "sbatch slurm.sbatch\n"
    assert any("--nodelist=b" in line and line.endswith(":20007 token") for line in started)


@pytest.mark.parametrize(("looks_until_joined", "refusal"), [(3, None), (10**6, "Not all nodes")])
def test_the_slurm_script_waits_for_every_node(monkeypatch, looks_until_joined, refusal):
    (code,) = re.findall(r"python -c '\n(.*?)'", (SCRIPTS / "slurm.sbatch").read_text(), re.DOTALL)
    looks = []

    def nodes():
        looks.append(len(looks) + 1 >= looks_until_joined)
        return [{"Alive": True}, {"Alive": looks[-1]}]

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=dict, nodes=nodes))
    monkeypatch.setitem(sys.modules, "time", SimpleNamespace(sleep=float))
    monkeypatch.setattr(sys, "argv", ["-c", "a:20007", "2"])
    with pytest.raises(SystemExit, match=refusal):
        exec(code, {})
    assert len(looks) == min(looks_until_joined, 150)
