"""Reading and writing YAML, including encodings and limits."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import InputError
from harness.spec import yaml_text

TRICKY = st.sampled_from(["1e6", "no", "null", "", "1_0", "007", "<<", "a: b", "2026-01-01", " x"])
TEXT = st.text(max_size=8) | TRICKY
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False) | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.integers(0, 9), inner, max_size=3)
    ),
    max_leaves=10,
)


@given(DATA)
def test_what_is_written_reads_back(data):
    assert yaml_text.parse(yaml_text.dump({"key": data}), "x").data == {"key": data}


@given(st.text("ab:-[]{},&*!|>'\"#? \n\t1<%@", max_size=25))
def test_any_text_is_data_or_a_plain_error(text):
    with contextlib.suppress(InputError):
        assert isinstance(yaml_text.parse(text, "x").problems, list)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"], ids=["plain", "bom", "two-boms"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_any_editor(tmp_path, encoding, mark, newline):
    path = tmp_path / "my café.yaml"
    path.write_bytes(f"{mark}a: é{newline}b: 3e-4{newline}".encode(encoding))
    document = yaml_text.read_file(path)
    assert document.data == {"a": "é", "b": 0.0003}
    assert document.lines["b",] == 2


@pytest.mark.parametrize(
    "content",
    [
        "a: 1\nb: é\n".encode("cp1252"),
        "a: 1\rb: é\r".encode("mac-roman"),
        "a: 1\r\nb: é".encode("utf-16")[:-1],
    ],
)
def test_a_file_that_cannot_be_decoded_is_refused_with_its_line_and_a_remedy(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.yaml:2: this is not UTF-8 text\. Save the file as"):
        yaml_text.read_file(tmp_path / "a.yaml")


def test_merge_keys_yield_to_a_mappings_own():
    document = yaml_text.parse("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "x")
    assert document.data["b"] == {"x": 1, "y": 3}
    assert document.problems == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "explanation"),
    [
        (BOMB, "at most 20,000 values"),
        ("[" * 30 + "]" * 30, "at most 20 levels"),
        ("[" * 5000, "nest"),
        ("a: &a [*a]", "needs a complete &a"),
        ("a: !!python/object/apply:os.system [ls]", "no YAML tags"),
        ("a: 1\n---\nb: 2", "second document"),
        ("a:\n\tb: 1", "x:2: .*not tabs"),
        ("a:\xa01\nb: 2", "non-breaking"),
        ("```yaml\na: 1\n```", "Remove the ``` lines"),
        ("a: \x00", "control characters"),
    ],
)
def test_refusals(text, explanation):
    with pytest.raises(InputError, match=explanation):
        yaml_text.parse(text, "x")


def test_a_huge_file_is_refused(tmp_path):
    (tmp_path / "big.yaml").write_text("#" * 300_000)
    with pytest.raises(InputError, match="256 KB"):
        yaml_text.read_file(tmp_path / "big.yaml")
