"""Runs the files of scripts/cluster, and Ray's autoscaler, on nodes in network namespaces.

`slurm` mounts Debian 12's packages of Slurm on two nodes, so nothing is installed, and says how to
get them. `kuberay` runs the commands that KubeRay would make of rayjob.yaml, and needs `weed`.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import yaml
from slow_runs import ROOT, UPDATE, Record, require, save, seconds_until, whole, write_project

from harness.store import remote
from tests.support import summary
from tests.support.namespaces import SWITCH, NamespaceCluster, become_the_switch, host, ray_flags
from tests.support.servers import s3_store

FILES = ROOT / "scripts" / "cluster"
# As in the image, and in an environment that a Slurm user has activated.
INSTALLED = {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "libhwloc15")
DEBS = ROOT.parent / "slurm"
MEMORY_MB = 4000
# It needs no munge, and enforces memory by polling, so that the machine's cgroups stay untouched.
SLURM_CONF = """
ClusterName=trial
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=30
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=5
JobAcctGatherParams=OverMemoryKill,NoShared
SlurmdParameters=config_overrides
StateSaveLocation={disk}/state
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
NodeName=node[0-1] CPUs=1 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
FAKE_HEAD = "f" * 51 + "00000"


def start_slurm(cluster: NamespaceCluster) -> dict[str, str]:
    """Start Slurm on two nodes, and return the variables that its commands need."""
    folder = cluster.folder
    packages = list(DEBS.glob("*.deb"))
    require(packages, f"first run this in the folder {DEBS}: apt-get download {' '.join(PACKAGES)}")
    for package in packages:
        subprocess.run(["dpkg", "--extract", package, folder / "slurm"], check=True)
    for program in list((folder / "slurm/usr/sbin").glob("*-wlm")):
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(disk=cluster.disk))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for node in (0, 1):
        # As Debian sets a machine up, its own name leads to a loopback address.
        hosts = f"127.0.0.1 localhost\n127.0.1.1 node{node}\n{host(1 - node)} node{1 - node}\n"
        (folder / f"hosts-{node}").write_text(hosts)
        setup = [f"hostname node{node}", f"mount --bind {folder}/hosts-{node} /etc/hosts"]
        setup += [f"mount -t overlay -o lowerdir={folder}/slurm/usr:/usr slurm /usr"]
        cluster.add_node(" && ".join([*setup, "mount -t tmpfs none /sys/fs/cgroup"]))
    variables = INSTALLED | {"SLURM_CONF": str(folder / "slurm.conf")}
    variables |= {"RAY_TMPDIR": str(cluster.disk), "TMPDIR": str(cluster.disk)}
    cluster.serve(0, "slurmctld", "-D", **variables)
    for node in (0, 1):
        cluster.serve(node, "slurmd", "-D", **variables)
    return variables


def slurm(cluster: NamespaceCluster) -> Record:
    """Run slurm.sbatch until its time is short, and after the requeue until its memory is."""
    variables, folder = start_slurm(cluster), cluster.folder
    run, log = folder / "results/slow/slurm-1", folder / "slurm-1.out"

    def call(*command: str) -> str:
        service = cluster.serve(0, *command, **variables)
        service.process.wait()
        return str(service.log.read_text().strip())

    def state() -> str:
        time.sleep(2)
        return call("squeue", "--noheader", "--states=all", "--jobs=1", "--format=%T")

    def has_reached(env_steps: int) -> bool:
        require(state() in ("PENDING", "RUNNING"), "the job has ended")
        return run.exists() and summary(run)["env_steps"] >= env_steps

    write_project(folder)
    seconds_until("Slurm is up", lambda: call("sinfo", "--noheader", "--format=%D %t") == "2 idle")
    limits = ["--cpus-per-task=1", f"--mem={MEMORY_MB}"]
    call("sbatch", *limits, str(FILES / "slurm.sbatch"), "--exp=slow.yaml", "--num-learners=2")
    try:
        seconds_until("It trains", lambda: has_reached(2 * UPDATE))
        minutes = int(re.findall(r"\d+", call("squeue", "--noheader", "--format=%M"))[-2])
        call("scontrol", "update", "job=1", f"TimeLimit={minutes + 5}")
        seconds_until("It is queued again", lambda: state() == "PENDING")
        call("scontrol", "update", "job=1", "TimeLimit=60")
        record: Record = {"slurm": call("sinfo", "--version"), "time_limit": whole(run)}
        saved = record["time_limit"]["env_steps"]
        require(record["time_limit"]["status"] == "interrupted", "it was not saved")
        seconds_until("It trains again", lambda: has_reached(saved + 2 * UPDATE))
        require(summary(run)["attempts"][-1]["env_steps"] == saved, "it did not resume")
        (folder / "leak-on-node0").touch()
        seconds = seconds_until("It has ended", lambda: state() not in ("RUNNING", "COMPLETING"))
        record["memory_limit"] = whole(run) | {"state": state(), "ended_after": seconds}
        require("memory limit" in log.read_text(), "its log does not say why it ended")
        require(record["memory_limit"]["status"] != "running", "it was not saved")
    finally:
        call("scancel", "1")
        seconds_until("Nothing is left", lambda: not call("squeue", "--noheader"))
        print(log.read_text())
    return record


def pod_flags(group: Record, defaults: Record) -> list[str]:
    """Return the flags of `ray start` that KubeRay gives the pods of a group."""
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    memory = int(limits["memory"].removesuffix("Gi")) * 2**30
    defaults |= {"metrics-export-port": 8080, "dashboard-agent-listen-port": 52365}
    flags = defaults | {"num-cpus": limits["cpu"], "memory": memory} | group["rayStartParams"]
    # A pod's /dev/shm is as large as its memory, and a node's here is not.
    return [f"--{key}={value}" for key, value in flags.items()] + [
        "--object-store-memory=200000000"
    ]


def kuberay(cluster: NamespaceCluster) -> Record:
    """Start rayjob.yaml's head and worker, and submit its entrypoint with a short budget."""
    job = yaml.safe_load((FILES / "rayjob.yaml").read_text())["spec"]
    pods, disk = job["rayClusterSpec"], str(cluster.disk)
    head, worker = cluster.add_node(), cluster.add_node()
    with s3_store(SWITCH) as secret:
        os.environ.update(secret)
        variables = INSTALLED | secret | {"RAY_TMPDIR": disk, "TMPDIR": disk}
        flags = pod_flags(pods["headGroupSpec"], {"dashboard-host": "0.0.0.0"})
        local = {"RAY_ADDRESS": "127.0.0.1:6379"}
        cluster.start_rays({head: ["--head", "--no-monitor", *flags]}, **variables, **local)
        flags = pod_flags(pods["workerGroupSpecs"][0], {"address": cluster.address})
        cluster.start_rays({worker: flags}, **variables, RAY_ADDRESS=cluster.address)
        entrypoint = shlex.split(job["entrypoint"].replace("BUCKET", "runs"))
        entrypoint += ["--seeds=2", "--set=stop.iterations=2", "--set=report=false"]
        runtime_env = json.dumps(yaml.safe_load(job["runtimeEnvYAML"]))
        flags = ["--address", cluster.url, "--runtime-env-json", runtime_env]
        done = cluster.ray("job", "submit", *flags, "--", *entrypoint, timeout=1500)
        print(done.stdout)
        require(not done.returncode, "the job has failed")
        totals = summary(remote.fetch(remote.locate("s3://runs/runs/clean_up/first")))
    return {"status": totals["status"], "runs": [each["status"] for each in totals["runs"]]}


def autoscaler(cluster: NamespaceCluster) -> Record:
    """Run a short and a long trial on a head without CPUs, whose autoscaler adds the nodes."""
    small = {"CPU": 1, "object_store_memory": 10**8}
    kinds = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    kinds["small"] = {"resources": small, "node_config": {}, "min_workers": 0, "max_workers": 2}
    # Under its own name, it would need a file of defaults that Ray's wheel lacks.
    provider: Record = {"type": "external", "module": PROVIDER}
    provider |= {"use_node_id_as_ip": True, "head_node_id": FAKE_HEAD}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config = {"cluster_name": "trial", "max_workers": 2, "idle_timeout_minutes": 0.2, "auth": {}}
    config |= {"provider": provider | {"launch_multiple": True, "gcs_address": cluster.address}}
    config |= {"available_node_types": kinds, "head_node_type": "ray.head.default"}
    config |= {f"{whose}setup_commands": [] for whose in ("", "head_", "worker_")}
    config |= {f"{whose}_start_ray_commands": [] for whose in ("head", "worker")}
    config |= {"initialization_commands": [], "cluster_synced_files": [], "file_mounts": {}}
    (file := cluster.folder / "autoscaling.yaml").write_text(yaml.safe_dump(config))
    head = cluster.add_node()
    flags = ["--head", "--dashboard-host=0.0.0.0", f"--autoscaling-config={file}"]
    names = ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")
    variables = dict.fromkeys(names, FAKE_HEAD) | {"RAY_FAKE_CLUSTER": "1"}
    variables["RAY_enable_autoscaler_v2"] = "1"
    cluster.start_rays({head: [*flags, *ray_flags(head, 0)]}, **INSTALLED | variables)
    run = cluster.folder / "results/slow/sweep"
    train = ["--exp", write_project(cluster.folder), "--results-dir", run.parents[1]]
    train += ["--run-id=sweep", "--num-workers=0"]
    train += [f"--set=sweep.parameters={{stop.env_steps: [{10**9}, {2 * UPDATE}]}}"]
    # This provider's nodes share a folder, where each would unpack sent files over the others'.
    flags = ["--address", cluster.url, "--submission-id=sweep", "--runtime-env-json"]
    flags += [json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "180"}})]
    entrypoint = ["python", "-m", "harness.train", *train]
    job = cluster.serve(head, "ray", "job", "submit", *flags, "--", *entrypoint, **INSTALLED)
    counts = [0]

    def has_nodes(count: int) -> bool:
        require(count == 0 or job.process.poll() is None, "the job has ended")
        time.sleep(2)
        if (now := cluster.living_node_count() - 1) != counts[-1]:
            counts.append(now)
        return bool(now == count)

    def env_steps() -> int:
        return int(summary(run / "trial-000")["env_steps"])

    try:
        seconds_until("Two nodes are added", lambda: has_nodes(2))
        seconds_until("The short trial's node is removed", lambda: has_nodes(1))
        then = env_steps()
        seconds_until("The long trial goes on", lambda: env_steps() > then)
        cluster.ray("job", "stop", "--address", cluster.url, "sweep")
        seconds_until("The last node is removed", lambda: has_nodes(0))
    finally:
        print(job.log.read_text(), *map(Path.read_text, cluster.folder.rglob("monitor.err")))
    trials = [whole(run / name) for name in ("trial-000", "trial-001")]
    outcomes = [(each["status"], each["restarts"]) for each in trials]
    require(outcomes == [("interrupted", 0), ("finished", 0)], f"the trials ended as {outcomes}")
    return {"nodes": counts, "trials": trials}


def main() -> None:
    parts = {part.__name__: part for part in (slurm, kuberay, autoscaler)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=ROOT / "results/reference/clusters.json")
    flags = parser.parse_args()
    become_the_switch()
    for name in flags.parts:
        with NamespaceCluster() as cluster:
            save(flags.out, name, parts[name](cluster))


if __name__ == "__main__":
    main()
