"""Counts, durations and names, as users type them."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.spec.quantities import (
    as_name,
    format_duration,
    parse_count,
    parse_duration,
    parse_name,
    parse_number,
)


@pytest.mark.parametrize(
    ("typed", "count"),
    [
        *[("1e6", 10**6), (1.0e7, 10**7), ("500k", 500_000), ("1_000_000", 10**6)],
        *[("1,000,000", 10**6), ("1.1M", 1_100_000), ("30m", 30 * 10**6), ("2 B", 2 * 10**9)],
    ],
)
def test_counts(typed, count):
    assert parse_count(typed) == count


@pytest.mark.parametrize(
    "typed", [1.5, "1,5", "0,001", "lots", True, math.inf, math.nan, "1e999", [1]]
)
def test_what_is_not_a_count(typed):
    with pytest.raises(ValueError, match="must be"):
        parse_count(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("30m", 1800),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
        (90, 90),
        ("2d", 172800),
        ("-1h30m", -5400),
    ],
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize("typed", ["30k", "1h30", "1h-5m", "", "1:30", True, "5ms", "1e999"])
def test_what_is_not_a_duration(typed):
    with pytest.raises(ValueError, match="must be a time"):
        parse_duration(typed)


@given(st.integers(0, 10**12))
def test_every_spelling_of_a_count_agrees(count):
    spellings = [str(count), f"{count:_}", f"{count:,}", f"{count // 1000}.{count % 1000:03}k"]
    assert {parse_count(spelling) for spelling in spellings} == {count}


@given(st.floats(0.1, 1e8))
def test_a_shown_duration_reads_back_closely(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.06)


@given(st.text("0123456789.,_eEkmhs+- ", max_size=12) | st.text(max_size=5))
def test_any_text_is_a_finite_number_or_a_plain_error(text):
    for parse in (parse_count, parse_number, parse_duration):
        with contextlib.suppress(ValueError):
            assert math.isfinite(parse(text))


@given(st.text(max_size=200))
def test_any_text_gives_a_safe_folder_name(text):
    name = parse_name(as_name(text))
    assert not name.startswith(".")
    assert not set(name) & set('/\\:*?"<>|\0\n')
