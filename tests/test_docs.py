"""The manual names all that is public, its links lead somewhere, and its examples are accepted."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import yaml

from harness.commands import COMMANDS
from harness.spec.model import Spec
from tests.support import ROOT
from tests.support.bots import real_bots
from tests.support.manual import CODE_BLOCK, examples, write_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
METHODS = ROOT / "results" / "reference" / "README.md"
LINK = re.compile(r'(?:\]\(|src=")([^)"\s]+)')
BUILD = ROOT / "tests" / "players" / "balance.x86_64"


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    return [link for link in LINK.findall(prose(page)) if "://" not in link]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def undocumented(names):
    """Returns those of the names that stand in no code span or example of the user's manual."""
    pages = [page for page in PAGES[2:] if page.name != "development.md"]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return sorted(set(names) - set(re.findall(r"[\w-]+", code)))


def spec_keys(block=Spec.__base__):
    """Yields the keys of each of our own blocks of a spec. ML-Agents documents its files itself."""
    if block.__module__.startswith(("harness.spec.blocks.", "harness.spec.model")):
        yield from (field.alias or name for name, field in block.model_fields.items())
    for kind in block.__subclasses__():
        yield from spec_keys(kind)


def complete_specs():
    """Yields each YAML example that has `env`. One without it shows only a part of a spec."""
    for page in PAGES:
        for number, text in enumerate(examples(page, "yaml"), 1):
            if "env" in yaml.safe_load(text):
                yield pytest.param(page, text, id=f"{page.name}-{number}")


@pytest.mark.parametrize("page", [*PAGES, METHODS], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert [link for link in relative_links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {ROOT / link.partition("#")[0] for link in relative_links(readme)}
    assert [page.name for page in others if page not in linked] == []


@pytest.mark.parametrize("name", ["harness", "harness.methods", "envs.meltingpot", "envs.unity"])
def test_every_public_name_is_documented(name):
    assert undocumented([*importlib.import_module(name).__all__, "no_such_name"]) == [
        "no_such_name"
    ]


def test_every_key_of_the_spec_is_documented():
    keys = set(spec_keys())
    assert {"stop", "gae_lambda", "editor_port", "min_learners"} <= keys
    assert undocumented(keys) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(cli, command):
    flags = set(re.findall(r"--[a-z][a-z-]*[a-z]\b(?!-)", cli(command, "--help")[1]))
    assert undocumented(flags) == ["--help"]


@pytest.mark.parametrize(("page", "text"), list(complete_specs()))
def test_an_example_spec_is_accepted(cli, monkeypatch, page, text):
    monkeypatch.setattr(sys, "path", list(sys.path))  # A dry run adds the spec's folder to it.
    write_files(page)
    if "bots: download" in text:
        text = text.replace("bots: download", f"bots: {real_bots()}")
    Path("example.yaml").write_text(text.replace("builds/MyGame", str(BUILD)), encoding="utf-8")

    # A dry run does not call a user's code, so a spec that has some is trained briefly.
    has_code = any(f"{file.stem}:" in text for file in Path().glob("*.py"))
    has_code &= "unity" not in text  # It would wait for the Editor.
    has_code &= "name: rllib" not in text  # It would start Ray.
    brief = ["--local", "--set=stop.env_steps=256", "--set=report=false"]
    status, _, errors = cli("train", "--exp", "example.yaml", *brief if has_code else ["--dry-run"])
    assert status == 0, errors
