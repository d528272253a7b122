"""Which of the user's files a cluster's nodes need."""

import ast
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from envs.digests import files_under
from envs.references import searchable
from harness.spec.model import Spec
from harness.store.run_folder import RunFolder
from harness.usercode import files, reading
from harness.usercode.files import Files
from harness.usercode.naming import Named

# These import a module whose name may be known only when they run.
_IMPORTERS = ("import_module", "__import__", "iter_modules", "walk_packages", "resolve_name")


def files_for(specs: Sequence[Spec], references: Iterable[str] = ()) -> Files:
    """Return the modules that the specs and `references` import, and the data that goes with them.

    Where a module imports by a computed name, each module that this may be counts as imported.
    """
    folders = [folder for spec in specs for folder in searchable(spec.python_path)]
    find = files.on_search_path([*folders, os.curdir])
    texts = [text for spec in specs for *_, text in Named().add_spec(spec.to_data()).arguments]
    found = files.files_of(specs) | files.gather(files.wanted_by(references, texts), find)
    seen: set[str] = set()
    while new := [name for name in found if name.endswith(".py") and name not in seen]:
        seen.update(new)
        possible = [each for name in new for each in _may_import(name, found[name], texts)]
        found = files.gather(possible, find) | found
    return _package_data(found) | found


def _may_import(name: str, path: Path, given: Sequence[str]) -> Iterator[str]:
    """Yield the files that a module may import by a computed name. `given` are the spec's texts."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):
        return
    if not any(map(_is_computed_import, nodes)):
        return
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    own = [text for text in constants if isinstance(text, str)]
    for text in [*own, *given]:
        yield from reading.module_files(text.partition(":")[0])
    root = files.root_of(name, path)
    package = Path(name).parent
    # Its own package, those that it imports or names, and `games.` or `level_` before a variable.
    imported = [used.removesuffix(".py") for used in reading.files_used(path.read_bytes(), name)]
    starts = [f"{stem}/" for stem in [package.as_posix(), *imported] if stem != "."]
    starts += [text.partition("{")[0].partition("%")[0].replace(".", "/") for text in own]
    for start in starts:
        if start[:1].isidentifier() and start.replace("/", "_").isidentifier():
            pattern = f"{start}**/*.py" if start.endswith("/") else f"{start}*.py"
            is_prefix = start.endswith(("/", "_"))
            for each in root.glob(pattern) if is_prefix and len(start) < 200 else ():
                yield each.relative_to(root).as_posix()


def _is_computed_import(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
    first = node.args[0] if node.args else None
    is_plain = isinstance(first, ast.Constant) and str(first.value)[:1] != "."
    return called in _IMPORTERS and not is_plain


def _package_data(found: Files) -> Files:
    """Return what is not source in the imported packages, apart from other packages and runs."""
    modules = {name: path for name, path in found.items() if name.endswith(".py")}
    packages = {
        package.as_posix(): files.root_of(name, path) / package
        for name, path in modules.items()
        for package in Path(name).parents[:-1]
    }
    data: Files = {}
    for package, folder in packages.items():

        def is_left_out(name: str, folder: Path = folder) -> bool:
            is_other = os.path.exists(folder / name / "__init__.py")  # noqa: PTH110
            return name.endswith((".py", ".pyc")) or is_other or RunFolder(folder / name).exists()

        data |= {f"{package}/{n}": path for n, path in files_under(folder, is_left_out).items()}
    return data
