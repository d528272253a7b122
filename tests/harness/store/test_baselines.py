import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from harness.store import baselines
from tests.servers import answering
from tests.support import ROOT

PUBLISHED = ROOT.parent / "shared" / "data" / "meltingpot" / "meltingpot-results-2.1.1.feather"
TABLE = b"scenario,mapla,focal_per_capita_return\ns,random,1\ns,acb,5\ns,acb,9\n"


def test_the_published_table():
    if not PUBLISHED.exists():
        pytest.skip(f"DeepMind's table is not at {PUBLISHED}")
    table = baselines.find_baselines(str(PUBLISHED))
    rooms = table["territory__rooms_2"]
    assert len(table) == 262
    assert [rooms["lowest"], rooms["highest"]] == pytest.approx([91.3, 299.5], abs=0.05)


def test_it_is_downloaded_only_on_request_and_then_kept(no_cached_baselines, monkeypatch):
    answers, asked = [(404, b""), (200, b"<html>a login page"), (200, TABLE)], []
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


@given(st.sampled_from([b"", b"ARROW1", b"FEA1", TABLE]), st.binary(max_size=60))
def test_any_bytes_give_a_table_or_a_clear_error(start, rest):
    with contextlib.suppress(InputError):
        assert all(
            own["lowest"] <= own["highest"] for own in baselines.parse(start + rest, "x").values()
        )


def test_a_number_or_name_that_is_unclear_is_refused():
    semicolons = TABLE.replace(b",", b";") + b"s;acb;10,5"
    assert baselines.parse(semicolons, "x")["s"]["highest"] == 10.5
    for row in (b's,acb,"1,295"', b"**s**,acb,0"):
        with pytest.raises(InputError, match="not a table of baselines"):
            baselines.parse(TABLE + row, "x")
