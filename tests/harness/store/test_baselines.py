"""Downloading and reading DeepMind's table of baselines."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from harness.store import baselines
from tests.support.bots import real_table
from tests.support.servers import answering

TABLE = b"scenario,mapla,focal_per_capita_return\ns,random,1\ns,acb,5\ns,acb,9\n"


def test_the_published_table():
    table = baselines.find_baselines(str(real_table()))
    rooms = table["territory__rooms_2"]
    assert len(table) == 262
    assert [rooms["lowest"], rooms["highest"]] == pytest.approx([91.3, 299.5], abs=0.05)


def test_it_is_downloaded_only_on_request_and_then_kept(no_cached_baselines, monkeypatch):
    answers = [(404, b""), (200, b"<html>a login page"), (200, TABLE)]
    asked = []
    with answering(lambda path, _: asked.append(path) or answers.pop(0)) as url:
        monkeypatch.setenv("HARNESS_BASELINES_URL", url)
        for cause in ("Cannot download", "has no"):
            with pytest.raises(InputError, match=cause):
                baselines.find_baselines("download")
            assert baselines.find_baselines(None) is None
        table = baselines.find_baselines("download")
        assert baselines.find_baselines("download") == baselines.find_baselines(None) == table
    assert table == {"s": {"lowest": 1, "highest": 9, "methods": {"acb": 7, "random": 1}}}
    assert len(asked) == 3


@pytest.mark.parametrize("above", [b"Melting Pot, all results\n\n", b"sep=,\n"])
def test_lines_above_the_header_are_passed_over(above):
    assert baselines.parse(above + TABLE, "x") == baselines.parse(TABLE, "x")


@given(st.sampled_from([b"", b"ARROW1", b"FEA1", TABLE]), st.binary(max_size=60))
def test_any_bytes_give_a_table_or_a_clear_error(start, rest):
    with contextlib.suppress(InputError):
        assert all(
            entry["lowest"] <= entry["highest"]
            for entry in baselines.parse(start + rest, "x").values()
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("delimiter", "score"), [(",", "1.5"), ("\t", "1.5"), (";", "1,5")])
def test_a_table_from_any_spreadsheet(encoding, newline, delimiter, score):
    rows = [["Scenario", "mapla", "focal_per_capita_return"], ["s", "opré", score], ["", "", ""]]
    content = "".join(delimiter.join(row) + newline for row in rows).encode(encoding)
    expected = {"s": {"lowest": 1.5, "highest": 1.5, "methods": {"opré": 1.5}}}
    assert baselines.parse(content, "x") == expected


def test_a_legacy_code_page_is_refused_with_its_line_and_a_remedy():
    with pytest.raises(InputError, match=r"^x:5: this is not UTF-8 text\. Save the file as UTF-8"):
        baselines.parse(TABLE + "s,opré,1".encode("cp1252"), "x")


def test_a_number_or_name_that_is_unclear_is_refused():
    semicolons = TABLE.replace(b",", b";") + b"s;acb;10,5"
    assert baselines.parse(semicolons, "x")["s"]["highest"] == 10.5
    for row in (b's,acb,"1,295"', b"**s**,acb,0"):
        with pytest.raises(InputError, match="not a table of baselines"):
            baselines.parse(TABLE + row, "x")
