"""Rules about the source tree that neither ruff nor import-linter can check."""

import ast
import functools
from collections import Counter

import pytest

from harness.spec.blocks.algorithms import ALGORITHMS
from harness.spec.blocks.environment import ENV_KINDS
from tests.support import ROOT

SOURCES = sorted(path for package in ("harness", "envs") for path in (ROOT / package).rglob("*.py"))


@functools.cache
def nodes():
    """Return every node of every source file's syntax tree, with the file's relative path."""
    return [
        (path.relative_to(ROOT).as_posix(), node)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def places_where(breaks_rule, outside=()):
    """Return `file:line` of each node that breaks a rule, in the files not under `outside`."""
    return [
        f"{file}:{getattr(node, 'lineno', 1)}"
        for file, node in nodes()
        if not file.startswith(outside) and breaks_rule(node)
    ]


def imported_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def imports_mock(node):
    return any(name.startswith(("unittest", "mock")) for name in imported_names(node))


def imports_private_ray(node):
    return any(name.startswith("ray.") and "._" in name for name in imported_names(node))


def compares_with(names):
    def compares(node):
        parts = ast.walk(node) if isinstance(node, ast.Compare | ast.MatchValue) else ()
        return any(isinstance(part, ast.Constant) and part.value in names for part in parts)

    return compares


def lacks_a_docstring(node):
    """Match a module, or a public class or function at its top level, without a docstring."""
    if not isinstance(node, ast.Module):
        return False
    definitions = [each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef)]
    public = [each for each in definitions if not each.name.startswith("_")]
    return not all(map(ast.get_docstring, [node, *public]))


# For each rule: an example that breaks it, and the files that it does not apply to.
RULES = {
    "mock": (imports_mock, "from unittest import mock", ()),
    "private Ray": (
        imports_private_ray,
        "from ray._private import state",
        ("harness/cluster/ray_private.py",),
    ),
    "algorithm's name": (
        compares_with(ALGORITHMS),
        "name in ('dqn', 'sac')",
        ("harness/spec/mlagents/", "harness/migrations.py"),
    ),
    "kind's name": (
        compares_with(ENV_KINDS),
        "env.kind == 'unity'",
        # The table's own file, and those where "meltingpot" is the name of a Python package.
        ("harness/spec/blocks/environment.py", "envs/meltingpot/"),
    ),
    "docstring": (lacks_a_docstring, "'A module.'\ndef run(): pass", ()),
}


@pytest.mark.parametrize("name", RULES)
def test_the_source_keeps_the_rule(name):
    breaks_rule, example, exempt = RULES[name]
    assert any(map(breaks_rule, ast.walk(ast.parse(example))))
    assert places_where(breaks_rule, exempt) == []


def test_no_folder_has_more_than_twenty_source_files():
    counts = Counter(path.parent.relative_to(ROOT).as_posix() for path in SOURCES)
    assert {folder: count for folder, count in counts.items() if count > 20} == {}
