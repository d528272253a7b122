"""The machine's limits, from made-up /proc and /sys folders."""

import os

import psutil
import pytest

from harness.spec import machine

GB = 2**30
UNLIMITED = 64, 512 * GB


@pytest.fixture
def limits(monkeypatch, tmp_path):
    """Return a function from a process's cgroups, their files and variables to its limits."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    memory = psutil.virtual_memory()._replace(total=512 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def limits(cgroups, files, **variables):
        texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (texts | {"proc/self/cgroup": cgroups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text else "")
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return machine.available_cores(), machine.memory_bytes()

    return limits


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("", {}, UNLIMITED),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, UNLIMITED),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GB}, (3, 4 * GB)),
        # The tightest limit may be at any depth, and a neighbour's does not count.
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/cpu.max": "800000 100000",
                "slurm/job_7/memory.max": 4 * GB,
                "slurm/job_7/step_0/cpu.max": "200000 100000",
                "slurm/job_7/step_0/memory.max": 8 * GB,
                "slurm/job_8/memory.max": GB,
            },
            (2, 4 * GB),
        ),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job\n1:name=systemd:/other\n0::/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100_000,
                "cpu/job/cpu.cfs_quota_us": 200_000,
                "cpu/job/cpu.cfs_period_us": 100_000,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 4 * GB,
                "memory/other/memory.limit_in_bytes": GB,
            },
            (2, 4 * GB),
        ),
        # Docker with version 1 mounts the container's own cgroup as the top.
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 4 * GB}, (64, 4 * GB)),
    ],
)
def test_the_limits_of_cgroups_count(limits, cgroups, files, expected):
    assert limits(cgroups, files) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_CPUS_ON_NODE": 8, "SLURM_MEM_PER_NODE": 4096}, (8, 4 * GB)),
        (
            {"SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 2, "SLURM_MEM_PER_CPU": 512},
            (2, 4 * GB),
        ),
        # `--mem=0` asks for the whole node.
        ({"SLURM_CPUS_ON_NODE": 128, "SLURM_MEM_PER_NODE": 0}, UNLIMITED),
    ],
)
def test_a_slurm_job_is_limited_also_without_a_cgroup(limits, variables, expected):
    assert limits("", {}, **variables) == expected


@pytest.mark.parametrize(("text", "threads"), [("3", 3), ("4,2", 4), ("", None), ("0", None)])
def test_openmps_variable_limits_threads(monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert machine.thread_limit() == threads
