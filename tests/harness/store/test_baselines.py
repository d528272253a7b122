"""Downloading and reading DeepMind's table of baselines."""

import contextlib

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from harness.metrics import scores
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


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (b"s,acb,many", "in line 7, the return 'many' of s is not a finite number"),
        (b"s,acb,nan", "in line 7, the return 'nan'"),
        (b"s,acb", "in line 7, the return ''"),
        (b"s,,3", "in line 7, s has no method"),
        (b"S 1,acb,3", "in line 7, 'S 1' is not the name"),
        (b"s,acb,1,295", "line 7 has more cells"),
    ],
)
def test_a_bad_cell_is_refused_with_its_line(row, problem):
    with pytest.raises(InputError, match=problem):
        baselines.parse(b"A title\n" + TABLE + b"\n" + row, "x")


def test_a_bad_cell_of_a_feather_file_is_refused_with_its_row(tmp_path):
    columns = {"scenario": "s", "mapla": "acb", "focal_per_capita_return": [1.0, None]}
    pd.DataFrame(columns).to_feather(tmp_path / "t.feather")
    with pytest.raises(InputError, match="in row 2, the return"):
        baselines.find_baselines(str(tmp_path / "t.feather"))


def test_only_a_scenarios_best_exploiter_counts():
    rows = b"s,exploiter_acb,-5\ns,exploiter_acb,11\ns,exploiter_opre,-9\ns,exploiter_opre,10\n"
    methods = {"acb": 7, "exploiter": 3, "random": 1}
    assert baselines.parse(TABLE + rows, "x")["s"] == {
        "lowest": -5,
        "highest": 11,
        "methods": methods,
    }


def scores_by_deepminds_method(file):
    """Return each method's score on each substrate, over the scenarios that any learner played."""
    runs = pd.read_feather(file).reset_index().rename(columns={scores.FOCAL: "earned"})
    runs = runs[runs["scenario"].isin(runs.loc[runs["mapla"] != "random", "scenario"])]
    exploiters = runs[runs["mapla"].str.startswith("exploiter_")]
    best = exploiters.loc[exploiters.groupby("scenario")["earned"].idxmax(), ["scenario", "mapla"]]
    runs = pd.concat(
        [runs.drop(exploiters.index), exploiters.merge(best).assign(mapla="exploiter")]
    )
    earned = runs.groupby("scenario")["earned"]
    lowest = earned.transform("min") - 1e-8
    runs["score"] = (runs["earned"] - lowest) / (earned.transform("max") - lowest)
    totals = runs.groupby(["substrate", "mapla", "training_run"])["score"].sum()
    per_run = totals / runs.groupby("substrate")["scenario"].nunique()
    return per_run.groupby(["substrate", "mapla"]).mean()


@pytest.mark.parametrize("edition", ["2.1.1", "later-edition"])
def test_every_method_has_the_score_of_deepminds_notebook(edition):
    table = baselines.find_baselines(str(real_table(edition)))
    expected = scores_by_deepminds_method(real_table(edition))
    substrates = expected.index.unique("substrate")
    assert len(substrates) == 49
    for substrate in substrates:
        own = [name for name in table if name.rpartition("_")[0] == substrate]
        names = [name for name in own if scores.has_scale(name, table[name])]
        played = {"episodes": 1, scores.FOCAL: 0, "standard_error": 1}
        entries = [scores.with_baseline({**played, "scenario": n}, table[n]) for n in names]
        found = scores.method_scores(entries, names)
        assert found == pytest.approx(expected[substrate].to_dict(), abs=1e-6), substrate
