"""`job_entry.NEEDED` agrees with the declared dependencies and with what training imports."""

import ast
import importlib.util
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.commands import job_entry
from tests.support import ROOT

OURS = ("envs", "harness")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def providers():
    """The distributions that provide each top-level module."""
    found = metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in found.items()}


def installed_with(text):
    """Return a requirement's distribution, and those that it directly requires."""
    requirement = Requirement(text)
    names = [requirement.name]
    for other in map(Requirement, metadata.requires(requirement.name) or []):
        extras = requirement.extras or [""]
        if not other.marker or any(other.marker.evaluate({"extra": extra}) for extra in extras):
            names.append(other.name)
    return set(map(canonicalize_name, names))


def imported_by(statements):
    """Yield the dotted name of each thing that the statements import."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "importlib.import_module":
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def files_of(name):
    """Return our source files that importing a dotted name runs."""
    parts = name.split(".")
    stems = [ROOT.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [file for file in files if parts[0] in OURS and file.exists()]


def libraries_of_training():
    """Return the libraries that the driver, the trainer, and any module that they load import.

    A late import of one of our modules is not followed. Those load the optional parts, such as
    reports and videos.
    """
    files = [*ROOT.glob("harness/runs/**/*.py"), *ROOT.glob("harness/training/**/*.py")]
    libraries = set()
    for file in files:
        tree = ast.parse(file.read_bytes())
        libraries |= {name.partition(".")[0] for name in imported_by(ast.walk(tree))}
        loaded = {other for name in imported_by(tree.body) for other in files_of(name)}
        files += loaded.difference(files)
    return libraries - {*OURS, *sys.stdlib_module_names}


def test_each_checked_module_comes_from_a_declared_dependency(providers):
    declared = {each.name: each.extras for each in map(Requirement, PROJECT["dependencies"])}
    for module, package in job_entry.NEEDED.items():
        wanted = Requirement(package)
        assert wanted.extras <= declared[wanted.name]
        assert providers[module] & installed_with(package), module


def test_each_library_that_training_imports_is_checked_or_comes_with_one_that_is(providers):
    # A node that runs a job has Ray with its dashboard.
    present = set().union(*map(installed_with, ["ray[default]", *job_entry.NEEDED.values()]))
    # Melting Pot is shipped with the job.
    present |= {Requirement(each).name for each in PROJECT["optional-dependencies"]["meltingpot"]}
    present.add("ml-collections")  # It is imported only for a config that has imported it already.
    libraries = libraries_of_training()
    assert "torch" in libraries
    assert [name for name in libraries if not providers.get(name, {name}) & present] == []


@pytest.mark.parametrize(("module", "package"), job_entry.NEEDED.items())
def test_a_missing_library_is_named(monkeypatch, module, package):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != module)
    assert job_entry.problem((3, 11)) == f"The cluster's Python lacks {package}."


def test_an_old_python_is_named():
    assert "has Python 3.10" in job_entry.problem((3, 10))
    assert job_entry.problem((3, 11)) == ""
