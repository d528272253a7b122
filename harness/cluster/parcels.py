"""Sends large files to a cluster's nodes, each under the digest of its content.

A parcel that Ray can take goes as a package of its own, and a larger one through the run's object
store. Either way, a node unpacks it into the job's working directory, which Ray later deletes.
"""

import hashlib
import json
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from envs import sent
from harness.errors import InputError
from harness.store import remote
from harness.text import counted
from harness.usercode.files import Files

REMEDY = "With --results-dir s3://BUCKET/... or gs://..., it is sent through that store."
# The Jobs API takes a zip file of 100 MiB, and Ray does not compress it.
PACKAGE_BYTES = 95 * 2**20
_ZIP_ENTRY_BYTES = 512
_IN_STORE = ".sent"
_UNPACKED = ".unpacked"


def fits_a_package(found: Files) -> bool:
    """Return whether Ray takes these files as one package."""
    return sum(path.stat().st_size + _ZIP_ENTRY_BYTES for path in found.values()) <= PACKAGE_BYTES


class Parcels:
    """A job's parcels. Packages are written under `scratch`, and `results` may be a store."""

    def __init__(self, scratch: Path, results: Path | None) -> None:
        self._scratch = scratch
        self._store = results / _IN_STORE if results and remote.url_of(results) else None
        # For Ray's `py_modules`.
        self.packages: list[str] = []
        # By name in the working directory: the digest, whether it is a program, and where it is.
        self.files: dict[str, tuple[str, bool, str]] = {}
        self._places: dict[str, str] = {}

    def add(self, found: Files, program: str | None = None) -> bool:
        """Send files, by their names in the working directory. Return False if there is no way."""
        is_small = fits_a_package(found)
        if not (is_small or self._store):
            return False
        digests = {name: _digest(path) for name, path in found.items()}
        contents = {digests[name]: path for name, path in found.items()}
        source = (
            _put(contents, self._store) if self._store and not is_small else self._package(contents)
        )
        for name, path in found.items():
            # Windows has no such mode.
            is_program = name == program or bool(path.stat().st_mode & 0o100)
            self.files[name] = digests[name], is_program, source
        return True

    def add_place(self, place: str, found: Files, main: str = "") -> bool:
        """Do as `add` for what a spec names by `place`: the file `main` of these, or else all."""
        folder = f"{_IN_STORE}/{len(self._places)}"
        if is_sent := self.add({f"{folder}/{n}": p for n, p in found.items()}, f"{folder}/{main}"):
            self._places[place] = f"{folder}/{main}"
        return is_sent

    def write_listing(self, work: Path) -> None:
        """Tell the nodes what has been sent, by a file in the working directory."""
        listing = {"folder": str(Path.cwd()), "places": self._places, "files": self.files}
        (work / sent.LISTING).write_text(json.dumps(listing), encoding="utf-8")

    def _package(self, contents: Mapping[str, Path]) -> str:
        """Copy files into a package and return its name. Ray caches it by its content."""
        name = f"sent_{hashlib.sha256(''.join(sorted(contents)).encode()).hexdigest()[:16]}"
        if not (folder := self._scratch / name).exists():
            folder.mkdir()
            for digest, path in contents.items():
                shutil.copyfile(path, folder / digest)
            self.packages.append(str(folder))
        return name


def are_listed(work: str | Path) -> bool:
    """Return whether a working directory has parcels to unpack."""
    file = Path(work, sent.LISTING)
    return file.exists() and bool(json.loads(file.read_bytes())["files"])


def unpack() -> None:
    """Put the job's parcels into its working directory, unless this node has done so before.

    The job and each of Ray's workers call this first, so nodes that join later get them too.
    """
    folder, listing = sent.listing()
    if not listing.get("files"):
        return
    with filelock.FileLock(folder / f"{_UNPACKED}.lock"):
        if not (folder / _UNPACKED).exists():
            with ThreadPoolExecutor(8) as pool:
                files = listing["files"].items()
                jobs = [pool.submit(_fetch, folder / name, *entry) for name, entry in files]
            for job in jobs:
                job.result()
            (folder / _UNPACKED).touch()


def _put(contents: Mapping[str, Path], store: Path) -> str:
    """Upload the files that the store lacks, and return its URL."""
    with remote.reaching(store, InputError), ThreadPoolExecutor(8) as pool:
        new = contents.keys() - {path.name for path in remote.listing(store)}
        if new:
            megabytes = sum(contents[digest].stat().st_size for digest in new) / 1e6
            what = f"{counted(len(new), 'file')} ({megabytes:,.0f} MB)"
            print(f"Sending {what} to {remote.url_of(store)}.", file=sys.stderr)
        list(pool.map(lambda d: remote.put_file(store / d, contents[d], 0, sys.maxsize), new))
    return str(remote.url_of(store))


def _fetch(target: Path, digest: str, is_program: bool, source: str) -> None:
    if remote.is_url(source):
        with remote.reaching(stored := remote.locate(source) / digest, InputError):
            if not (remote.get_file(stored, target) and _digest(target) == digest):
                remote.delete(stored)  # It would never be sent again.
                raise InputError(
                    f"The copy of {target.name} in {source} is missing or damaged. Submit the job "
                    "again, which sends it anew."
                )
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(str(sent.unpacked(source)), digest), target)
    target.chmod(0o755 if is_program else 0o644)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
