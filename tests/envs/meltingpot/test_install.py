"""First use, with real pip and stand-in wheels, as tests reach no package index."""

import hashlib
import platform
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from envs.errors import EnvSetupError
from envs.meltingpot import install


def make_wheel(folder, package):
    """Write an empty wheel, and return the requirement that pins it by hash."""
    path = folder / f"{package}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{package}/__init__.py", "")
        info = f"{package}-1.0.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return f"{package}==1.0 --hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}\n"


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    """Pin two stand-in wheels in place of Melting Pot's, and return the first one's pin file."""
    for package in ("meltingpot", "dmlab2d"):
        (tmp_path / f"{package}.txt").write_text(make_wheel(tmp_path, package))
    monkeypatch.setattr(install, "PINNED", tmp_path)
    monkeypatch.setattr(install, "sys", _WithoutInstalledPackages())
    monkeypatch.delenv("HARNESS_NO_INSTALL")
    monkeypatch.setenv("HARNESS_CACHE_DIR", str(tmp_path / "my café"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return tmp_path / "meltingpot.txt"


class _WithoutInstalledPackages:
    """The `sys` module of a Python that finds no installed package."""

    meta_path = ()

    def __getattr__(self, name):
        return getattr(sys, name)


@pytest.mark.system
def test_concurrent_first_uses_install_once(pinned, capsys):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(install.require_package, ["meltingpot", "dmlab2d", "meltingpot"]))
    assert [path.name for path in found] == ["meltingpot", "dmlab2d", "meltingpot"]
    assert all(path.is_relative_to(install.cache_folder()) for path in found)
    printed = capsys.readouterr().err
    assert printed.count("Installing Melting Pot 2.4.1") == printed.count("Lua engine") == 1


@pytest.mark.system
def test_the_substrates_install_where_the_lua_engine_cannot(pinned, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    assert install.require_package("meltingpot").name == "meltingpot"
    assert install.find_package("dmlab2d") is None


@pytest.mark.system
def test_a_file_with_another_hash_is_not_installed(pinned):
    pinned.write_text(pinned.read_text()[:-9] + "00000000\n")
    with pytest.raises(EnvSetupError, match="HASHES"):
        install.require_package("meltingpot")
    assert install.find_package("meltingpot") is None


def test_it_can_be_turned_off(pinned, monkeypatch):
    monkeypatch.setenv("HARNESS_NO_INSTALL", "1")
    with pytest.raises(EnvSetupError, match="HARNESS_NO_INSTALL forbids"):
        install.require_package("meltingpot")


@pytest.mark.parametrize(
    ("system", "libc", "explanation"),
    [("Windows", ("", ""), "WSL 2"), ("Linux", ("glibc", "2.31"), "glibc 2.31 is not supported")],
)
def test_an_unsupported_platform_is_named(pinned, monkeypatch, system, libc, explanation):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with pytest.raises(EnvSetupError, match=explanation):
        install.require_package("dmlab2d")
