"""What each node of a cluster is asked before training."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from envs.references import extend_search_path
from harness.errors import InputError
from harness.rollout.adapters.kind import kind_of
from harness.spec.environment import EnvSpec
from harness.spec.resolving import Phase
from harness.store import remote

_COMPARED = ("torch", "onnxruntime", "numpy", "gymnasium")
# A network disk can take a moment to show a new file.
_PROBE_PAUSES = (0, 1, 2)


@dataclass(frozen=True)
class NodeCheck:
    # A URL or a file that it should see.
    probe: str | None
    envs: tuple[EnvSpec, ...]
    modules: frozenset[str]
    python_path: tuple[str, ...]

    @classmethod
    def about(cls, phases: Sequence[Phase], probe: str | None) -> "NodeCheck":
        specs = [phase.spec for phase in phases]
        return cls(
            probe,
            tuple(spec.env for spec in specs),
            frozenset(name for spec in specs for name in spec.user_packages()),
            tuple(folder for spec in specs for folder in spec.python_path),
        )


@dataclass(frozen=True)
class NodeReport:
    problems: list[str]
    # Why it does not see the results.
    storage: str | None
    versions: dict[str, str]


def inspect(questions: NodeCheck) -> NodeReport:
    return NodeReport(list(_problems(questions)), _blindness(questions.probe), versions())


def versions() -> dict[str, str]:
    found = {}
    for name in _COMPARED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found


def _problems(questions: NodeCheck) -> Iterator[str]:
    extend_search_path(questions.python_path)
    for name in sorted({*_COMPARED, *questions.modules}):
        if importlib.util.find_spec(name) is None:
            yield f"it has no module {name}. Install it there, or ship it with `submit --include`."
    found = [problem for env in questions.envs for problem in kind_of(env).node_problems()]
    yield from dict.fromkeys(found)


def _blindness(probe: str | None) -> str | None:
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
