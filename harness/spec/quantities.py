"""The kinds of value in a spec, each parsed from the ways people write it."""

import contextlib
import math
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator

LARGEST_COUNT = 10**15
# The value of `weights` that stands for every checkpoint that a run has kept.
ALL = "all"

_NUMBER = r"[-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_SCALED = re.compile(rf"({_NUMBER}) ?([kmb]?)", re.IGNORECASE)
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_TIME_PART = re.compile(rf"({_NUMBER}) ?([a-z]+) ?")
_TIME_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME = re.compile(r"\w[\w .+=@,()-]*(?<![ .])")


def show(value: object) -> str:
    """Return a user's value as text that is short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _to_decimal(value: Any) -> Decimal | None:
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = Decimal(str(value))
    elif isinstance(value, str) and _GROUPED.fullmatch(value.strip()):
        number = Decimal(value.replace(",", ""))
    elif isinstance(value, str) and (match := _SCALED.fullmatch(value.strip())):
        number = Decimal(match[1]) * _SCALES[match[2].lower()]
    else:
        return None
    return number if math.isfinite(number) else None


def parse_number(value: Any) -> float:
    """Return a finite float, from a number or from text such as `3e-4`, `1,000` or `2.5k`."""
    if (number := _to_decimal(value)) is None:
        raise ValueError(f"must be a finite number, such as 0.5 or 3e-4, not {show(value)}.")
    return float(number)


def parse_count(value: Any) -> int:
    """Return an integer, from a number or from text such as `500k` or `1e6`. `m` is million."""
    number = _to_decimal(value)
    if number is None or number != number.to_integral_value():
        raise ValueError(f"must be a whole number, such as 20, 500k or 1e6, not {show(value)}.")
    if abs(number) > LARGEST_COUNT:
        raise ValueError(f"must be at most 1e15, not {show(value)}.")
    return int(number)


def parse_duration(value: Any) -> float:
    """Return seconds, from a bare number or from parts such as `1h30m`. Here `m` is minutes."""
    text = str(value).strip().lower()
    seconds = math.nan
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif len(text) < 100 and not _TIME_PART.sub("", text):
        parts = _TIME_PART.findall(text)
        if parts and not any(number[0] in "+-" for number, _ in parts[1:]):
            sign = -1 if text[0] == "-" else 1
            seconds = sign * sum(
                abs(float(n)) * _TIME_UNITS.get(unit, math.nan) for n, unit in parts
            )
    if not abs(seconds) <= LARGEST_COUNT:
        raise ValueError(f"must be a time, such as 90s, 30m, 1h30m or 2d, not {show(value)}.")
    return seconds


def format_duration(seconds: float) -> str:
    """Return a duration in its two largest units, in a form that `parse_duration` reads."""
    if seconds < 59.5:
        return f"{seconds:.2g}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")]
    first = next(position for position, (amount, _) in enumerate(parts) if amount)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)


def parse_flag(value: Any) -> bool:
    """Return a bool, from true, yes or on, or from false, no or off, in any case."""
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise ValueError(f"must be true or false, not {show(value)}.")
    return flag


def parse_text(value: Any) -> str:
    """Return text or an integer as text. Raise `ValueError` for anything else."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"must be text, not {show(value)}. Put it in quotes.")
    return str(value)


def parse_name(value: Any) -> str:
    """Return text that can name a folder on any system. Raise `ValueError` for other text."""
    text = parse_text(value)
    if not _NAME.fullmatch(text) or len(text.encode(errors="replace")) > 120:
        raise ValueError(
            f"{show(text)} cannot name a folder. Use up to 120 letters, digits, spaces, "
            "'_', '-' and '.', starting with a letter or digit."
        )
    return text


def parse_weights(value: Any) -> str:
    """Return `latest`, `best`, `all`, or a checkpoint's env steps in plain digits."""
    if (word := str(value).strip().lower()) in ("latest", "best", ALL):
        return word
    with contextlib.suppress(ValueError):
        if (env_steps := parse_count(word)) >= 0:
            return str(env_steps)
    raise ValueError(
        f"must be latest, best, all or a checkpoint's env steps such as 128k, not {show(value)}."
    )


def as_name(text: str) -> str:
    """Return the nearest text that `parse_name` accepts."""
    name = re.sub(r"[^\w .+=@,()-]", "_", text).encode()[:100].decode(errors="ignore")
    return re.sub(r"^\W|[ .]$", "_", name) or "_"


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Number = Annotated[float, BeforeValidator(parse_number)]
Count = Annotated[int, BeforeValidator(parse_count)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Flag = Annotated[bool, BeforeValidator(parse_flag)]
Text = Annotated[str, BeforeValidator(parse_text)]
Name = Annotated[str, BeforeValidator(parse_name)]
WeightsChoice = Annotated[str, BeforeValidator(parse_weights)]
# Marks a list whose brackets may be left out when it has one member.
OneOrMany = BeforeValidator(_as_list)
