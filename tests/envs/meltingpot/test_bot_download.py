"""Downloading the bots' archive from a stand-in server."""

import io
import random
import tarfile

import pytest

from envs.errors import EnvSetupError
from envs.meltingpot.bots import assets
from tests.support.servers import answering

MODEL = "assets/saved_models/coins/puppet_1/saved_model.pb"
CONTENT = random.Random(0).randbytes(50_000)
pytestmark = pytest.mark.usefixtures("no_cached_baselines")


def archive(files, links=()):
    """Return a .tar.gz with these files, and with symbolic links given as (name, target)."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as tar:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def files_in(folder):
    """Return the paths of the files under a folder, without locks."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return sorted(path.relative_to(folder).as_posix() for path in files)


def test_only_a_whole_archive_counts_and_it_is_fetched_once(monkeypatch, tmp_path):
    whole = archive({MODEL: CONTENT})
    flipped = whole[:20_000] + bytes([whole[20_000] ^ 1]) + whole[20_001:]
    broken = [b"<html>a login page", whole[:30_000], whole[:-4], flipped, archive({"a.txt": b"a"})]
    answers = [(404, b""), *((200, each) for each in broken), (200, whole)]
    with answering(lambda *_: answers.pop(0)) as url:
        monkeypatch.setenv("HARNESS_BOTS_URL", url)
        while len(answers) > 1:
            with pytest.raises(EnvSetupError, match="Cannot download the bots"):
                assets.models_folder("download")
            assert not files_in(tmp_path)
            assert not assets.models_folder(None).is_relative_to(tmp_path)
        folder = assets.models_folder("download")
        assert assets.models_folder("download") == assets.models_folder(None) == folder
    assert (folder / "coins/puppet_1/saved_model.pb").read_bytes() == CONTENT


def test_nothing_but_the_models_files_is_unpacked(monkeypatch, tmp_path):
    strays = ["../stray.pb", "assets/saved_models/coins/../../../stray.pb", "assets/notes.txt"]
    links = [("assets/saved_models/coins/linked/saved_model.pb", "../puppet_1/saved_model.pb")]
    content = archive({MODEL: CONTENT, **dict.fromkeys(strays, b"x")}, links)
    with answering(lambda *_: (200, content)) as url:
        monkeypatch.setenv("HARNESS_BOTS_URL", url)
        folder = assets.models_folder("download")
    model = folder / "coins/puppet_1/saved_model.pb"
    assert files_in(tmp_path) == [model.relative_to(tmp_path).as_posix()]


def test_an_archive_past_the_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(assets, "MAX_UNPACKED_BYTES", len(CONTENT) - 1)
    with answering(lambda *_: (200, archive({MODEL: CONTENT}))) as url:
        monkeypatch.setenv("HARNESS_BOTS_URL", url)
        with pytest.raises(EnvSetupError, match="it holds more than"):
            assets.models_folder("download")
    assert not files_in(tmp_path)
