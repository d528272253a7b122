"""`code/`: a run's copy of the user's modules, and what has changed in them since."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from envs.references import extend_search_path
from harness.store.run_folder import RunFolder

CODE = "code"
_EARLIER = ".earlier"
_REFERENCE = re.compile(r"([^\W\d][\w.]*):[^\W\d][\w.]*")
_announced: set[str] = set()
_MOST_FILES, _MOST_BYTES = 500, 2**20
# The kinds of file that are kept too if a module has their name in it, such as a map.
_DATA_SUFFIXES = (".txt", ".map", ".lua", ".json", ".yaml", ".csv")


def keep_copy(run: RunFolder, modules: Iterable[str], folders: Sequence[str]) -> None:
    """Copy these modules from `folders` into the run, with those there that they import.

    A file that has changed since an earlier attempt keeps its earlier text in `code/.earlier/<n>`.
    """
    store = run.storage.child(CODE)
    current = dict(_sources(modules, [each for each in folders if not _is_copy(each)]))
    earlier = store.child(_EARLIER)
    displaced = earlier.child(str(len(earlier.names()) + 1))
    for name, content in current.items():
        folder, _, file = name.rpartition("/")
        place = store.child(folder) if folder else store
        if place.exists(file) and (old := place.read(file)) != content:
            (displaced.child(folder) if folder else displaced).write(file, old)
        place.write_if_changed(file, content)


def describe_changes(run: RunFolder, folders: Sequence[str]) -> list[str]:
    """Return a sentence if the modules in `folders` differ from the run's copy, or are gone."""
    copy = _copy_of(run)
    changed, gone = [], []
    for path in sorted(copy.rglob("*")):
        name = path.relative_to(copy)
        if name.parts[0] == _EARLIER or path.suffix not in (".py", *_DATA_SUFFIXES):
            continue
        homes = [Path(each) for each in folders if (Path(each) / name.parts[0]).exists()]
        if not homes:
            gone.append(name.parts[0])
        elif _lines(homes[0] / name) != _lines(path):
            changed.append(str(homes[0] / name))
    sentences = []
    if changed:
        sentences.append(
            f"{', '.join(changed)} changed since {run.path.name} was last trained, and is used as "
            f"it is now. The run's copy is in {copy}. To use that, add --set python_path={copy}."
        )
    if gone:
        names = ", ".join(dict.fromkeys(gone))
        sentences.append(
            f"{names} is no longer where the run found it, so its copy in {copy} is used."
        )
    return sentences


def fallback_path(run: RunFolder) -> list[str]:
    """Return the folder of the run's copy, if it has one. It goes last on a search path."""
    return [str(copy)] if (copy := _copy_of(run)).is_dir() else []


def make_importable(run: RunFolder) -> None:
    """Let the user's modules be imported from where the run found them, or else from its copy."""
    announce_imports(run)
    extend_search_path([*run.python_path(), *fallback_path(run)])


def announce_imports(run: RunFolder, references: Iterable[str] = ()) -> None:
    """Name the modules that a run's spec or these references will import. They can do anything."""
    named = [*references, *_texts_in(run.spec_data())]
    modules = {found[1] for text in named if (found := _REFERENCE.fullmatch(text))}
    new = sorted(m for m in modules - sys.modules.keys() - _announced if _files_of(m))
    _announced.update(new)
    if new:
        print(f"The run names code that is imported now: {', '.join(new)}.", file=sys.stderr)


def _texts_in(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict):
        yield from _texts_in(list(data.values()))
    elif isinstance(data, list):
        for each in data:
            yield from _texts_in(each)


def _copy_of(run: RunFolder) -> Path:
    return run.path.absolute() / CODE


def _is_copy(folder: str) -> bool:
    return Path(folder).name == CODE and RunFolder(Path(folder).parent).exists()


def _lines(path: Path) -> list[bytes] | None:
    """Return a file's lines, so that other line endings are no change. None if it is absent."""
    return path.read_bytes().splitlines() if path.is_file() else None


def _sources(modules: Iterable[str], folders: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and the content of these modules' files, and of all that they use."""
    waiting = [file for module in sorted(modules) for file in _files_of(module)]
    seen = set()
    for name in waiting:
        paths = (Path(folder) / name for folder in folders)
        if name in seen or not (path := next(filter(os.path.isfile, paths), None)):
            continue
        seen.add(name)
        with contextlib.suppress(OSError):
            if len(seen) <= _MOST_FILES and path.stat().st_size <= _MOST_BYTES:
                yield name, (content := path.read_bytes())
                waiting += _files_used(content, name) if name.endswith(".py") else []


def _files_of(module: str) -> list[str]:
    """Return the relative paths that importing a module may read. Our own packages have none."""
    parts = module.split(".")
    if parts[0] in ("envs", "harness"):
        return []
    stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py")]


def _files_used(source: bytes, name: str) -> list[str]:
    """Return the relative paths of what a module may import, and of the data files it names."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    package = name.split("/")[:-1]
    files = []
    for node in nodes:
        if isinstance(node, ast.Import):
            files += [file for alias in node.names for file in _files_of(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                files += _files_of(".".join([*base, *filter(None, [node.module]), alias.name]))
        elif isinstance(node, ast.Constant) and _is_data_file(node.value):
            files.append("/".join([*package, str(node.value)]))
    return files


def _is_data_file(text: object) -> bool:
    """Return whether a constant is the relative path of a data file below its module."""
    is_path = isinstance(text, str) and re.fullmatch(r"(\w[\w .-]*/)*\w[\w .-]*", text)
    return bool(is_path) and str(text).endswith(_DATA_SUFFIXES)
