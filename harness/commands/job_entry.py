"""What a submitted job runs first. It says in plain words if the nodes lack what we need.

This file is copied into the job. It must start on any Python, so it imports nothing of ours until
it has checked.
"""

import importlib.util
import sys

# What to install for each module that training needs and that a bare Ray lacks. A test holds this
# table to what the package imports.
NEEDED = {
    "torch": "torch",
    "gymnasium": "ray[rllib]",
    "pydantic": "pydantic",
    "yaml": "pyyaml",
    **{name: name for name in ("filelock", "platformdirs", "psutil", "pyarrow", "rich")},
    **{name: name for name in ("onnx", "onnxruntime", "optuna", "safetensors", "scipy")},
    **{name: name for name in ("numba", "tensorboard", "threadpoolctl")},
}


def problem(version: "tuple[int, int]") -> str:
    """Return what keeps this Python from running a job, or an empty string."""
    if version < (3, 11):
        return f"The cluster has Python {version[0]}.{version[1]}, and marl-harness needs 3.11."
    missing = [package for name, package in NEEDED.items() if not importlib.util.find_spec(name)]
    return f"The cluster's Python lacks {', '.join(missing)}." if missing else ""


if __name__ == "__main__":
    found = problem((sys.version_info[0], sys.version_info[1]))
    if found:
        remedy = "Give its nodes the image of scripts/cluster/Dockerfile, or use --runtime-env."
        print(f"Error: {found} {remedy}", file=sys.stderr)
        sys.exit(2)
    from harness.cluster.parcels import unpack
    from harness.commands import run_command
    from harness.errors import InputError

    try:
        unpack()
    except (InputError, OSError) as error:
        print(f"Error: The job's files cannot be fetched. {error}", file=sys.stderr)
        sys.exit(2)
    run_command(sys.argv[1], sys.argv[2:])
