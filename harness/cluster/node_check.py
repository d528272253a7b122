"""Checks, on one node of a cluster, that the node can run a spec and see its results."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from envs.references import extend_search_path, searchable
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of
from harness.spec import variables
from harness.spec.blocks.environment import EnvSpec
from harness.spec.resolving import Phase
from harness.store import remote

_COMPARED = ("torch", "onnxruntime", "numpy", "gymnasium")
# A network disk can take a moment to show a new file.
_PROBE_PAUSES = (0, 1, 2)


@dataclass(frozen=True)
class NodeCheck:
    """What a node needs to have."""

    # A URL or a file that the node should see.
    probe: str | None
    envs: tuple[EnvSpec, ...]
    modules: frozenset[str]
    python_path: tuple[str, ...]
    variables: frozenset[str]

    @classmethod
    def about(cls, phases: Sequence[Phase], probe: str | None) -> "NodeCheck":
        """Return the check for running these phases."""
        specs = [phase.spec for phase in phases]
        return cls(
            probe,
            tuple(spec.env for spec in specs),
            frozenset(name for spec in specs for name in spec.user_packages()),
            tuple(folder for spec in specs for folder in searchable(spec.python_path)),
            frozenset(variables.names_in([spec.to_data() for spec in specs])),
        )


@dataclass(frozen=True)
class NodeReport:
    """What a node lacks, and its versions of the packages that should match the driver's."""

    problems: list[str]
    # Why the node does not see the results, as the rest of a sentence about it.
    storage: str | None
    versions: dict[str, str]


def inspect(check: NodeCheck) -> NodeReport:
    """Return the report of the node that this runs on."""
    return NodeReport(list(_problems(check)), _storage_problem(check.probe), versions())


def versions() -> dict[str, str]:
    """Return the installed versions of the packages that all nodes should agree on."""
    found = {}
    for name in _COMPARED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found


def _problems(check: NodeCheck) -> Iterator[str]:
    extend_search_path(check.python_path)
    for name in sorted({*_COMPARED, *check.modules}):
        if importlib.util.find_spec(name) is None:
            yield f"it has no module {name}. Install it there, or ship it with `submit --include`."
    for name in sorted(check.variables):
        if not os.environ.get(name):
            yield f"the spec reads the variable {name}. Set it there before Ray starts."
    found = [problem for env in check.envs for problem in kind_of(env).node_problems()]
    yield from dict.fromkeys(found)


def _storage_problem(probe: str | None) -> str | None:
    if probe is None:
        return None
    if remote.is_url(probe):
        try:
            remote.check_writable(remote.locate(probe))
        except InputError as error:
            return f"fails to use the results' storage. {error}"
        return None
    for pause in _PROBE_PAUSES:
        time.sleep(pause)
        if Path(probe).exists():
            return None
    return f"does not share the folder {Path(probe).parent}."
