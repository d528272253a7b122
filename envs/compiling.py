"""Compiles functions with Numba, and keeps the machine code in the user's cache.

Numba's own cache lies beside the source, and notices changes only in the file of the outermost
function. Ours is named after all the source that can go into a function, wherever it is installed.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import llvmlite.binding as llvm
import numba
from numba.core import codegen, event, types
from numba.core.types.containers import Tuple
from numba.extending import register_jitable

from envs.cache import cache_root, holding

F = TypeVar("F", bound=Callable[..., Any])

# Compiled code allocates nothing, so it needs no reference counts, which would double its time.
OPTIONS = {"_nrt": False, "error_model": "numpy"}

# After waiting so long for another process's compiler, a process compiles for itself alone.
PATIENCE_SECONDS = 60.0

_loading = threading.Lock()


def compiled(function: F, **options: object) -> F:
    """Let compiled code call this function. Python itself should not."""
    return cast(F, register_jitable(**OPTIONS | options, no_cfunc_wrapper=True)(function))


# For a small function in a hot loop. Passing arrays to it would cost more than its work.
inlined = functools.partial(compiled, forceinline=True)
# For one that returns part of an array, which Numba allows only where it counts references.
array_view = functools.partial(inlined, _nrt=True)


class Kernel:
    """A function that is compiled, or loaded from the cache, when Python first calls it.

    It releases the GIL, and may call any `compiled` function under its own folder. Later calls must
    have arguments of the same types. If it has to be compiled, a line with any `label` says so.
    """

    def __init__(self, function: Callable[..., Any], label: str | None = None) -> None:
        self._function = function
        self._label = label
        self._loaded: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._loaded is None:
            with _loading:
                self._loaded = _load(self._function, tuple(map(_type_of, arguments)), self._label)
        return self._loaded(*arguments)

    @property
    def is_cached(self) -> bool:
        """Whether the cache has some form of it, which is quicker to find out than to load it."""
        return bool(_files_of(self._function))


class Loop(Kernel):
    """Calls the compiled `body(index, *arguments)` for each index below a count."""

    def __init__(self, body: Callable[..., None], label: str | None = None) -> None:
        super().__init__(_loop_over(body), label)

    def __call__(self, count: int, *arguments: Any) -> None:
        super().__call__(count, arguments)


@functools.cache
def _loop_over(body: Callable[..., None]) -> Callable[..., None]:
    def loop(count: int, arguments: tuple[Any, ...]) -> None:
        for index in range(count):
            body(index, *arguments)

    # These decide where it is cached, and under which name.
    loop.__module__, loop.__qualname__ = body.__module__, f"each_{body.__name__}"
    return loop


def _type_of(example: Any) -> types.Type:
    if type(example) is tuple:
        return Tuple(list(map(_type_of, example)))
    found = numba.typeof(example)
    # A field of an array of records counts as contiguous whenever there is only one record.
    has_records = isinstance(found, types.Array) and isinstance(found.dtype, types.Record)
    return found.copy(layout="A") if has_records else found


@functools.cache
def _load(
    function: Callable[..., Any], signature: tuple[types.Type, ...], label: str | None
) -> Callable[..., Any]:
    def load(uses_cache: bool, on_miss: Callable[[], None]) -> Callable[..., Any]:
        dispatcher = numba.njit(nogil=True, **OPTIONS)(function)
        if uses_cache:
            with _our_locator():
                dispatcher.enable_caching()
        listener = _OnCompile(dispatcher, on_miss)
        with _records_named_by_layout(), event.install_listener("numba:compile", listener):
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(Callable[..., Any], dispatcher)

    def refuse() -> None:
        raise FileNotFoundError

    def announce() -> None:
        if label:
            print(f"Compiling {label}. {outcome}", file=sys.stderr, flush=True)

    # Numba replaces each file at once, so loading needs no lock.
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        return load(True, refuse)
    with locked(folder_for(function)) as (can_keep, outcome):
        try:
            return load(can_keep, announce)
        except (EOFError, pickle.UnpicklingError):  # A power cut can leave a file half written.
            for path in _files_of(function):
                path.unlink()
            return load(can_keep, announce)


def folder_for(function: Callable[..., Any]) -> Path:
    """Return the folder in the cache that is named after all the source beside a function's."""
    package = Path(inspect.getfile(sys.modules[function.__module__])).parent
    return cache_root() / "compiled" / _source_hash(package)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[tuple[bool, str]]:
    """Lock a folder of the cache. Yield whether it can be written, and a sentence on that.

    Of several processes that start together, one then compiles and the others load its work.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(holding(folder / "lock", "compiling", PATIENCE_SECONDS))
        except TimeoutError as error:
            state = False, f"It cannot be kept for the next run, as {error}."
        except OSError as error:
            remedy = "Set HARNESS_CACHE_DIR to a folder that you can write to."
            state = False, f"It cannot be kept for the next run ({error}). {remedy}"
        else:
            state = True, f"This happens once, and is kept in {folder}."
        yield state


def _files_of(function: Callable[..., Any]) -> list[Path]:
    return list(folder_for(function).glob(f"*.{function.__qualname__}-*.nb[ic]"))


@functools.cache
def _source_hash(package: Path) -> str:
    config = numba.config
    # Numba's own key leaves out NUMBA_BOUNDSCHECK and NUMBA_OPT, which change the machine code.
    settings = numba.__version__, bool(config.BOUNDSCHECK), config.OPT
    # Unlike nodes may share a home folder, and one's code is of no use to another.
    cpu = config.CPU_NAME or llvm.get_host_cpu_name()
    features = config.CPU_FEATURES, codegen.get_host_cpu_features()
    machine = sys.version_info[:2], llvm.get_process_triple(), cpu, features
    digest = hashlib.sha256(repr((settings, machine)).encode())
    for path in [Path(__file__), *sorted(package.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return f"{package.name}-{digest.hexdigest()[:16]}"


@contextlib.contextmanager
def _records_named_by_layout() -> Iterator[None]:
    """Name a record type in machine code after its fields, within the block.

    Numba takes a counter of the process. Two levels that different processes have compiled could
    then have one name, and a process that loads both would run one's code for the other.
    """

    @functools.cache
    def mangling_args(record: types.Record) -> tuple[str, tuple[int]]:
        digest = hashlib.sha256(record.name.encode()).digest()
        return "Record", (int.from_bytes(digest[:7], "big"),)

    record_type: Any = types.Record
    before = record_type.mangling_args
    record_type.mangling_args = property(mangling_args)
    try:
        yield
    finally:
        record_type.mangling_args = before


@contextlib.contextmanager
def _our_locator() -> Iterator[None]:
    """Use `CacheLocator` within the block only, so that a user's own functions are unaffected."""
    before = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = before


class CacheLocator:
    """Tells Numba where a function's machine code is kept. Numba prescribes its methods."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self:
        return cls(folder_for(function))

    def ensure_cache_path(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> str:
        return self._folder.name

    def get_disambiguator(self) -> str:
        return "kernel"


class _OnCompile(event.Listener):
    """Calls `action` when a dispatcher starts to compile, which it does not for cached code."""

    def __init__(self, dispatcher: object, action: Callable[[], None]) -> None:
        self._dispatcher, self._action = dispatcher, action

    def on_start(self, started: event.Event) -> None:
        if started.data["dispatcher"] is self._dispatcher:
            self._action()

    def on_end(self, _: object) -> None:
        pass
