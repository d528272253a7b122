"""Finds the folder of the bots' models, and downloads DeepMind's archive of them."""

import gzip
import http.client
import os
import re
import shutil
import tarfile
import urllib.request
import zlib
from pathlib import Path
from typing import BinaryIO

import rich.console
import rich.progress

from envs import sent
from envs.cache import cache_root, holding
from envs.digests import files_under
from envs.errors import EnvSetupError
from envs.meltingpot import install
from envs.meltingpot.names import DOWNLOAD

URL = f"https://storage.googleapis.com/dm-meltingpot/{install.ASSET_ARCHIVE}"
MAX_UNPACKED_BYTES = 8 * 10**9
# A file of one model. No part can be `..`, so nothing is written outside the target.
_MODEL_FILE = re.compile(r"(?:\./)?(?:[\w-]+/)*?saved_models/((?:[\w-]+/){2,3}\w[\w.-]*)", re.ASCII)


def models_folder(named: str | None) -> Path:
    """Return the folder of the bots' models. Raise `EnvSetupError` if `named` is none.

    `named` is `download`, or `saved_models` or a folder that the assets unpack into. Without it,
    an earlier download counts, and otherwise the assets of the installed Melting Pot.
    """
    downloaded = cache_root() / "bots" / install.ASSET_ARCHIVE.removesuffix(".tar.gz")
    if named == DOWNLOAD and not downloaded.is_dir():
        _download(os.environ.get("HARNESS_BOTS_URL", URL), downloaded)
    if named in (None, DOWNLOAD) and downloaded.is_dir():
        return downloaded
    if named is None:
        return install.require_package("meltingpot") / "assets" / "saved_models"
    folder = Path(os.path.expanduser(sent.local(named))).absolute()  # noqa: PTH111
    if not folder.is_dir():
        raise EnvSetupError(
            f"The bots' folder {named} does not exist. Name Melting Pot's unpacked assets, "
            f"or `{DOWNLOAD}`."
        )
    inner = [folder / "assets" / "saved_models", folder / "saved_models"]
    return next((each for each in inner if each.is_dir()), folder)


def model_files(named: str) -> dict[str, Path]:
    """Return the files of the models in the folder `named`, by their names in `saved_models`."""
    if named == DOWNLOAD or not os.path.isdir(named):  # noqa: PTH112 - Path's can raise
        return {}
    folder = models_folder(named)
    models = sorted(file.parent for file in folder.glob("*/*/saved_model.pb"))
    inner = (file for model in models for file in files_under(model, lambda _: False).values())
    return {file.relative_to(folder).as_posix(): file for file in inner}


def _download(url: str, target: Path) -> None:
    """Unpack the archive's models into `target`, which appears only once all is checked."""
    partial = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with holding(Path(f"{target}.lock"), "downloading the bots", 3600):
            if target.is_dir():  # Another process has done it meanwhile.
                return
            shutil.rmtree(partial, ignore_errors=True)
            try:
                _fetch(url, partial)
                partial.rename(target)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        tarfile.TarError,
        http.client.HTTPException,
    ) as error:
        raise EnvSetupError(
            f"Cannot download the bots from {url} into {target.parent}: "
            f"{str(getattr(error, 'reason', error)).rstrip('.')}. Try again, set HARNESS_BOTS_URL "
            "to a mirror, or unpack the archive yourself and name its folder."
        ) from None


def _fetch(url: str, folder: Path) -> None:
    console = rich.console.Console(stderr=True)
    console.print(f"Downloading DeepMind's bots from {url}.", markup=False, soft_wrap=True)
    columns = [rich.progress.BarColumn(), rich.progress.DownloadColumn()]
    progress = rich.progress.Progress(
        *columns, rich.progress.TimeRemainingColumn(), console=console
    )
    with urllib.request.urlopen(url, timeout=30) as response, progress:
        size = int(response.headers.get("Content-Length") or 0)
        _unpack(progress.wrap_file(response, size), folder)


def _unpack(archive: BinaryIO, folder: Path) -> None:
    """Write the models' plain files into `folder`. Links and everything else are left out."""
    unpacked_bytes = 0
    with gzip.GzipFile(fileobj=archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            unpacked_bytes += member.size
            if unpacked_bytes > MAX_UNPACKED_BYTES:
                raise ValueError(f"it holds more than {MAX_UNPACKED_BYTES // 10**9} GB")
            found = _MODEL_FILE.fullmatch(member.name)
            if found and member.isfile() and (content := tar.extractfile(member)):
                file = folder / found[1]
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("wb") as output:
                    shutil.copyfileobj(content, output)
        while stream.read(2**20):  # The checksum comes last.
            pass
    if not any(folder.glob("*/*/saved_model.pb")):
        raise ValueError("it holds no bots")
