"""What a module's source imports and reads, as far as that shows without running it."""

import ast
import functools
import re
from collections.abc import Iterator

from harness.spec.section import is_reference

# The kinds of file that count as part of the code that names them, such as a map.
_DATA_SUFFIXES = (
    *(".txt", ".map", ".lua", ".json", ".yaml", ".yml", ".toml", ".xml"),
    *(".csv", ".tsv", ".npy", ".npz"),
)
# Melting Pot and its engine are the game, which has an identity of its own.
_NOT_THE_USERS = ("envs", "harness", "meltingpot", "dmlab2d", "__main__")
_WRITERS = re.compile(r"write_\w+|to_\w+|save\w*|touch|unlink|FileHandler")


def module_files(module: str) -> list[str]:
    """Return the relative paths that importing a module may read."""
    parts = module.split(".")
    if parts[0] in _NOT_THE_USERS or not all(part.isidentifier() for part in parts):
        return []
    stems = ["/".join(parts[:length]) for length in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (f"{stem}/__init__.py", f"{stem}.py")]


def data_file(text: object) -> str | None:
    """Return a value as the relative path of a data file, if it is one that leads only down."""
    name = text.removeprefix("./") if isinstance(text, str) else ""
    is_path = name.endswith(_DATA_SUFFIXES) and re.fullmatch(r"(\w[\w .-]*/)*\w[\w .-]*", name)
    return name if is_path else None


@functools.lru_cache(maxsize=1024)
def files_used(source: bytes, name: str) -> tuple[str, ...]:
    """Return the relative paths of what the module in the file `name` may import or read."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return ()
    package = name.split("/")[:-1]
    files = [
        file for node in nodes for each in _imports(node, package) for file in module_files(each)
    ]
    written = _written_texts(nodes)
    for node in nodes:
        if (path := data_file(_path_in(node))) and written.isdisjoint({path, path.split("/")[-1]}):
            # It may be opened from beside the module, or from the folder above its package.
            files += ["/".join([*package, path]), path]
    return tuple(dict.fromkeys(files))


def defined_names(source: bytes) -> set[str]:
    """Return the public classes and functions that one of our modules defines itself."""
    kinds = (ast.ClassDef, ast.FunctionDef)
    names = (node.name for node in ast.parse(source).body if isinstance(node, kinds))
    return {name for name in names if not name.startswith("_")}


def _imports(node: ast.AST, package: list[str]) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else []
        parent = [*base, *filter(None, [node.module])]
        yield from (".".join([*parent, *filter(str.isidentifier, [a.name])]) for a in node.names)
    elif isinstance(node, ast.Constant) and is_reference(node.value):
        yield str(node.value).partition(":")[0]
    elif isinstance(node, ast.Call) and _called(node) in ("import_module", "__import__"):
        yield from (text for first in node.args[:1] if (text := _text(first)))


def _path_in(node: ast.AST) -> str | None:
    """Return a text, or the texts at the end of `a / "b" / "c"` or of `join(a, "b", "c")`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        parts = [_path_in(node.left), _text(node.right)]
    elif isinstance(node, ast.Call) and _called(node) in ("join", "joinpath", "Path"):
        parts = list(map(_text, node.args))
    else:
        return _text(node)
    return "/".join(filter(None, parts)) if parts and parts[-1] else None


def _written_texts(nodes: list[ast.AST]) -> set[str]:
    """Return the texts in the paths that a module writes to. A log is no part of the code."""
    paths = [
        part
        for call in nodes
        if isinstance(call, ast.Call) and _writes(call)
        for path in [*call.args[:1], getattr(call.func, "value", call.func)]
        for part in ast.walk(path)
    ]
    values: dict[str | None, list[ast.AST]] = {}
    for name, value in _assignments(nodes):
        values.setdefault(name, []).extend(ast.walk(value))
    for part in paths:  # It grows by what each variable in it was given.
        paths += values.pop(_name(part) or "", [])
    return set(filter(None, map(_text, paths)))


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[str | None, ast.AST]]:
    """Yield the name of each variable, attribute or parameter, with a value that it is given."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from ((_name(target), node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield _name(node.target), node.value
        elif isinstance(node, ast.arguments):
            given = [
                *zip(reversed(node.args), reversed(node.defaults), strict=False),
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
            ]
            yield from ((parameter.arg, default) for parameter, default in given if default)


def _writes(call: ast.Call) -> bool:
    if _called(call) != "open":
        return bool(_WRITERS.fullmatch(_called(call) or ""))
    modes = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
    return any(re.fullmatch(r"[wax][bt+]*", _text(mode) or "") for mode in modes)


def _called(call: ast.Call) -> str | None:
    return _name(call.func)


def _name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
