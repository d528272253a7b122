"""What every command's flags have in common."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from envs.errors import suggest
from harness.errors import InputError
from harness.spec.quantities import parse_count, parse_weights

SWITCH: dict[str, Any] = {"action": "store_true"}
_MOST = 10**7


class Parser(argparse.ArgumentParser):
    """A parser that takes `-` or `_` in a flag, and answers a wrong flag with the nearest."""

    def __init__(self, command: str, **options: Any) -> None:
        super().__init__(f"harness {command}", allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Raise `InputError`, where argparse would print the usage and exit."""
        raise InputError(f"{message}. --help lists the flags.")

    def add_code_flags(self) -> None:
        """Add the flags that say which code of a stored run may run."""
        trust = "let someone else's run execute the code and programs that it names"
        self.add_argument("--trust-code", help=trust, **SWITCH)
        accept = "use your modules, fork or build as they are now, not as the run was trained"
        self.add_argument("--accept-changes", help=accept, **SWITCH)

    def add_weights(self, flag: str, text: str, default: str | None = "latest") -> None:
        """Add a flag that chooses a run's saved weights."""
        metavar = "latest|best|all|ENV_STEPS"
        self.add_argument(flag, help=text, type=_weights, default=default, metavar=metavar)

    def parse(self, arguments: Sequence[str], stray_hint: str = "") -> argparse.Namespace:
        """Return the flags. `stray_hint` is added to the error for an argument without a flag."""
        parsed, unknown = self.parse_known_args([with_dashes(argument) for argument in arguments])
        if unknown and unknown[0].startswith("--"):
            flag = unknown[0].partition("=")[0]
            flags = [name for action in self._actions for name in action.option_strings]
            raise InputError(f"{flag} is not a flag. {suggest(flag, flags)}")
        if unknown:
            raise InputError(f"'{unknown[0]}' follows no flag. {stray_hint}".rstrip())
        return parsed


def with_dashes(argument: str) -> str:
    """Return an argument with `-` for `_` in its flag's name. A value stays as it is."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def counting_from(least: int) -> Callable[[str], int]:
    """Return an argparse `type` that reads a count as a spec does, from `least` up."""

    def parse(text: str) -> int:
        try:
            if not least <= (count := parse_count(text)) <= _MOST:
                raise ValueError(f"must be from {least} to {_MOST:,}")
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
        return count

    return parse


def _weights(text: str) -> str:
    try:
        return parse_weights(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
