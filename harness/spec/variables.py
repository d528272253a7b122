"""Values that a spec takes from environment variables, written as `{from_env: NAME}`.

A spec keeps that mapping, and so does all that is stored or sent. The variable is read only where
the user's code is called, so only the arguments of that code can be given in this way.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from harness import redaction
from harness.errors import InputError
from harness.redaction import FROM_ENV, is_variable

MISPLACED = (
    "only the arguments of your own code, as under env.args, can come from a variable. A run "
    "stores every other value so that it can be repeated. Write it out, or give it with --set."
)


def with_values(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return keyword arguments with each variable's text in its place. Raise `InputError`."""
    return {name: value_of(given) for name, given in (arguments or {}).items()}


def value_of(given: Any) -> Any:
    """Return one argument with each variable's text in its place. Raise `InputError`."""
    if is_variable(given):
        return read(given[FROM_ENV])
    if isinstance(given, Mapping):
        return with_values(given)
    return [value_of(member) for member in given] if isinstance(given, list) else given


def read(name: object) -> str:
    """Return a variable's text. If that may be a key, messages hide it. Raise `InputError`."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        # It is not shown, as a shell may have put the key itself there.
        raise InputError(f"{FROM_ENV} takes a variable's name without a $, such as GAME_KEY.")
    if not (value := os.environ.get(name)):
        raise InputError(
            f"the environment variable {name} is {'not set' if value is None else 'empty'}. "
            "Set it where the command runs, which for a job is on the cluster's nodes."
        )
    redaction.remember({name: value, "key": value})
    return value


def places(data: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the keys that lead to each variable in a spec's or a policy's data, and its name."""
    # A sweep's keys are dotted.
    owners = [part for key in path for part in str(key).split(".")][:-1]
    if is_variable(data) and any(owner.endswith("args") for owner in owners):
        yield path, data[FROM_ENV]
    elif isinstance(data, Mapping | list | tuple):
        for key, member in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from places(member, (*path, key))


def names_in(data: Any) -> list[str]:
    """Return the variables that a spec's or a policy's data reads."""
    return sorted({str(name) for _, name in places(data)})


def remedy(key: str) -> str:
    """Return what to do about a credential that is written out under this dotted key."""
    if "args." not in key:
        return "Put it into an environment variable, and have your code read that."
    return f"Put it into an environment variable, and write {{{FROM_ENV}: NAME}} in its place."
