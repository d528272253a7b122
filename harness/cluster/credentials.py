"""Refuses to send a credential to a cluster, where anyone who lists the jobs could read it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import redaction
from harness.spec import variables
from harness.spec.draft import Draft
from harness.spec.problems import located
from harness.spec.yaml_text import dotted
from harness.usercode import files

_WHY = "which anyone who lists the cluster's jobs could read."
_ON_THE_NODES = "Give it to the nodes instead, as a secret or in their environment."


def in_spec(draft: Draft) -> Iterator[str]:
    """Yield a problem for each credential that is written out in a spec."""
    for path in redaction.find(draft.data):
        remedy = f"{variables.remedy(dotted(path))} Set that variable on the nodes."
        yield located(draft, path, f"is a key or a password, {_WHY} {remedy}")


def in_command(words: Sequence[str]) -> Iterator[str]:
    """Yield a problem for each credential in a job's arguments."""
    shown = redaction.redact_command(words)
    for (index,) in redaction.find(list(words)):
        place = " ".join(shown[index - 1 : index + 1] if index else shown[:1])
        yield (
            f"`{place}` has a key or a password, {_WHY} {_ON_THE_NODES} A spec takes it from "
            f"there with {{{redaction.FROM_ENV}: NAME}}."
        )


def in_runtime_env(data: Mapping[str, Any], file: str) -> Iterator[str]:
    """Yield a problem for each credential in a runtime environment, or in a file that Ray adds."""
    for path in redaction.find(data):
        remedy = "" if path[0] == "env_vars" else " pip fills in ${NAME} from there."
        yield f"{file}: {dotted(path)} has a key or a password, {_WHY} {_ON_THE_NODES}{remedy}"
    for block in (data.get(key) for key in ("pip", "uv", "conda")):
        named = block.get("packages") if isinstance(block, dict) else block
        if isinstance(named, str) and files.is_file(Path(named)):
            yield from in_file(Path(named))


def in_file(path: Path) -> Iterator[str]:
    """Yield a problem if a file that a job cannot do without holds a credential."""
    if redaction.is_credential_file(path):
        yield f"{path} holds a key or a password, {_WHY} {_ON_THE_NODES} Have it read from there."
