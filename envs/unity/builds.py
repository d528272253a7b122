"""A Unity build's files: its program, found as by Unity's trainer, and their digest."""

import os
import re
import sys
from pathlib import Path

from envs import sent
from envs.digests import GameIdentity, cached_digest, files_under
from envs.unity.errors import UnityError

_SYSTEMS = {".x86_64": "Linux", ".x86": "Linux", ".app": "macOS", ".exe": "Windows"}
# Beside the program: the engine, and the game's code if it was built with IL2CPP.
_LIBRARIES = ("UnityPlayer.so", "UnityPlayer.dll", "GameAssembly.so", "GameAssembly.dll")
# What a player writes into its own build as it runs.
_WRITTEN = re.compile(r"(.*/)?(ML-Agents/Timers|Demonstrations|output_log\.txt|[^/]*\.log)")


def build_name(path: str) -> str:
    """Return a build's name, without its folder and its platform's extension."""
    return _stem(Path(path)).name


def find_program(path: str, platform: str = sys.platform) -> Path:
    """Return the executable of the build at `path`. Raise `UnityError` with a remedy if none."""
    given = Path(os.path.expanduser(sent.local(path))).absolute()  # noqa: PTH111
    stem = _stem(given)
    candidates = _candidates(given, stem, platform)
    # Path's own tests raise on a name that is too long.
    found = next((program for program in candidates if os.path.isfile(program)), None)  # noqa: PTH113
    if found is None:
        for suffix, system in _SYSTEMS.items():
            other = Path(f"{stem}{suffix}")
            if other not in candidates and os.path.exists(other):  # noqa: PTH110
                problem = "has no program in it" if system == _system(platform) else "is for"
                which = "" if system == _system(platform) else f" {system}"
                raise UnityError(
                    f"The build {other} {problem}{which}. Build the game for {_system(platform)}."
                )
        raise UnityError(
            f"The Unity build {given} was not found: there is no {candidates[0]}. "
            "Name the game's program, or leave the path out to train in the Editor."
        )
    if platform != "win32" and not os.access(found, os.X_OK):
        raise UnityError(
            f"The Unity build {found} is not executable, as happens after unzipping. "
            "Run `chmod +x` on it."
        )
    return found


def build_identity(path: str) -> GameIdentity:
    """Return the name of the build at `path`, and a digest of its program and its data."""
    program = find_program(path).resolve()
    if program.parts[-3:-1] == ("Contents", "MacOS"):
        data, files = program.parents[1], {}
    else:
        data = _data_folder(program)
        libraries = {name: program.with_name(name) for name in _LIBRARIES}
        files = {"program": program} | {n: file for n, file in libraries.items() if file.is_file()}
    try:
        files |= {f"data/{n}": file for n, file in files_under(data, _WRITTEN.fullmatch).items()}
        return {"name": build_name(path), "digest": cached_digest(program, files)}
    except OSError as error:
        raise UnityError(f"The Unity build {path} cannot be read: {error}.") from None


def linux_build_files(path: str) -> dict[str, Path]:
    """Return the files of the Linux build at `path` by relative name, the program first.

    Return none if there is no such build. A program without Unity's data may need any other file.
    """
    given = Path(path)
    found = filter(os.path.isfile, _candidates(given, _stem(given), "linux"))
    if not (program := next(found, None)) or not (data := _data_folder(program.resolve())).is_dir():
        return {}
    program = program.resolve()
    libraries = {file.name: file for file in sorted(data.parent.glob("*.so*")) if file.is_file()}
    inner = files_under(data, _WRITTEN.fullmatch)
    return {program.name: program} | libraries | {f"{data.name}/{n}": inner[n] for n in inner}


def _data_folder(program: Path) -> Path:
    data = Path(f"{_stem(program)}_Data")
    return data if data.is_dir() else program.with_name("Data")  # As the player looks for it.


def _stem(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _SYSTEMS else path


def _system(platform: str) -> str:
    return {"win32": "Windows", "darwin": "macOS"}.get(platform, "Linux")


def _candidates(given: Path, stem: Path, platform: str) -> list[Path]:
    if platform == "win32":
        inside = [p for p in _inside(stem, ".exe") if not p.name.startswith("UnityCrashHandler")]
        return [Path(f"{stem}.exe"), *inside]
    if platform == "darwin":
        programs = Path(f"{stem}.app", "Contents", "MacOS")
        return [programs / stem.name, *_inside(programs, ""), stem]
    named = [given] if _SYSTEMS.get(given.suffix) == "Linux" else []
    return [*named, Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem, *_inside(stem, ".x86_64")]


def _inside(folder: Path, suffix: str) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name.lower().endswith(suffix))
    except OSError:
        return []
