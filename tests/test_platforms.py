"""What differs on Windows and macOS. Their faults are injected, as the tests run on Linux."""

import ast
import ctypes
import platform
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
import torch
import wandb

from envs import compiling
from envs.cache import cache_root
from harness.cluster import reaper
from harness.console import display
from harness.errors import RunError
from harness.spec import sources
from harness.store import storage
from harness.text import shell_command
from harness.tracking import connecting
from harness.training.gpu import require_cuda
from harness.usercode import trust
from tests.support import ROOT, Command, servers
from tests.support.unity import player, unity_spec


@pytest.mark.parametrize("name", [".netrc", "_netrc"])
def test_a_wandb_login_is_found_under_either_name_and_with_any_mode(tmp_path, monkeypatch, name):
    monkeypatch.delenv("NETRC")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert not connecting._has_login("http://127.0.0.1:9")
    (tmp_path / name).write_text("machine 127.0.0.1:9\n  login user\n  password key\n")
    (tmp_path / name).chmod(0o644)
    assert connecting._has_login("http://127.0.0.1:9")


@pytest.mark.parametrize(
    ("platform", "cause"), [("win32", "build of torch has no CUDA"), ("darwin", "Apple's GPU")]
)
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, platform, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("envs.cuda.cards.sys", types.SimpleNamespace(platform=platform))
    with pytest.raises(RunError, match=cause):
        require_cuda()


def test_the_search_for_processes_survives_psutils_error_on_macos(monkeypatch):
    def environ(process):
        raise SystemError

    monkeypatch.setattr(psutil.Process, "environ", environ)
    assert reaper.marked_processes("folder") == set()


@pytest.mark.parametrize("is_modern", [True, False])
def test_windows_console_gets_a_live_view_only_if_it_takes_escape_codes(monkeypatch, is_modern):
    modes = []
    kernel32 = types.SimpleNamespace(
        GetConsoleMode=lambda handle, mode: 1,
        SetConsoleMode=lambda handle, mode: modes.append(mode) or is_modern,
    )
    monkeypatch.setattr(ctypes, "windll", types.SimpleNamespace(kernel32=kernel32), raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", types.SimpleNamespace(get_osfhandle=int))
    monkeypatch.setattr(display, "sys", types.SimpleNamespace(platform="win32"))
    assert display._takes_escape_codes(sys.__stdout__) is is_modern
    assert modes == [4]


def test_a_virus_scanner_that_holds_each_file_for_a_moment_ends_no_run(
    train, monkeypatch, tmp_path
):
    refused = set()

    def refusing_once(action):
        def wrapped(path, *others, **options):
            is_ours = str(tmp_path) in str(path) and not options
            if is_ours and (action.__name__, str(path)) not in refused:
                refused.add((action.__name__, str(path)))
                raise PermissionError(13, "Access is denied")
            return action(path, *others, **options)

        return wrapped

    monkeypatch.setattr(storage, "_RETRY_PAUSES", [0])
    for owner, name in [(Path, "rename"), (Path, "replace"), (shutil, "rmtree")]:
        monkeypatch.setattr(owner, name, refusing_once(getattr(owner, name)))
    settings = {"checkpoints.keep": 1, "checkpoints.every_env_steps": 1, "report": False}
    result = train(settings, unity_spec(player("balance"), steps=1000))
    assert result.status == "finished"
    assert {name for name, _ in refused} == {"rename", "replace", "rmtree"}


def test_a_printed_command_suits_both_cmd_and_powershell(monkeypatch):
    words = [r"C:\Program Files\python.exe", "--resume", "my runs\\a&b\\", "a,b", "", "x=1"]
    monkeypatch.setattr("harness.text.sys", types.SimpleNamespace(platform="win32"))
    expected = r"""C:\"Program Files"\python.exe --resume "my runs\a&b\\" "a,b" "" x=1"""
    assert shell_command(words) == expected


def test_sync_hands_each_runs_records_to_wandb(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(subprocess, "call", lambda command: calls.append(command[4:]))
    assert cli("sync", "sweep")[0] == 2
    names = ["a/wandb/offline-run-1", "a/wandb/offline-run-2", "b/wandb/offline-run-1"]
    records = [Path("sweep", name) for name in names]
    for record in records:
        record.mkdir(parents=True)
    assert cli("sync", "sweep")[0] == 0
    assert calls == [records[:2], records[2:]]


def test_each_script_for_users_has_a_batch_file():
    for name in ("train", "test"):
        batch = (ROOT / "scripts" / f"{name}.cmd").read_bytes()
        assert f'prepare_venv.py" {name}'.encode() in batch
        assert batch.count(b"\n") == batch.count(b"\r\n")


def test_a_path_from_another_system_stays_as_it_was_stored(tmp_path):
    foreign = "/srv/runs/old" if sys.platform == "win32" else r"C:\runs\old"
    draft = sources.find({"population": {"guests": {"old": {"run": foreign}}}}).drafts[0]
    sources.anchor_paths(draft, tmp_path)
    assert draft.get("population", "guests", "old", "run") == foreign


def test_an_intel_mac_is_told_why_it_cannot_install(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    main = runpy.run_path(ROOT / "scripts" / "prepare_venv.py")["main"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="for Intel Macs"):
        patch.setattr(sys, "platform", "darwin")
        main()


@pytest.fixture
def setting_up(tmp_path, monkeypatch):
    """Return `main` of a copy of the script that makes .venv, and the commands that it has run."""
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/prepare_venv.py", "requirements.lock", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    main = runpy.run_path(tmp_path / "scripts" / "prepare_venv.py")["main"]
    commands = []

    def run(*command):
        commands.append(list(map(str, command)))
        python = main.__globals__["PYTHON"]
        python.parent.mkdir(parents=True, exist_ok=True)
        for name in (python.name, f"pip{python.suffix}"):
            python.with_name(name).touch()

    main.__globals__["run"] = run
    monkeypatch.setattr(sys, "argv", ["prepare_venv.py", "train"])
    monkeypatch.delenv("PYTHON", raising=False)
    return main, commands


def test_setting_up_takes_a_lock_that_nfs_grants_and_happens_once(setting_up, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    locks = []
    # This is what Linux makes of `flock` on NFS.
    monkeypatch.setattr(fcntl, "flock", lambda *given: locks.append(fcntl.lockf(*given)))
    main, commands = setting_up
    main()
    main()
    assert (len(locks), [command[2] for command in commands]) == (1, ["venv", "pip"])


@pytest.mark.parametrize(
    ("flags", "is_asked"),
    [
        ("--exp clean_up --num-gpus 1", True),
        ("--num-gpus=0.5", True),
        ("--set resources.gpus=2", True),
        ("--exp asking.yaml", True),
        ("--resume run", True),
        ("--exp clean_up --num-gpus 0 --seed 1", False),
        ("--exp plain.yaml", False),
    ],
)
def test_asking_for_a_gpu_installs_its_extra_once(
    setting_up, tmp_path, monkeypatch, flags, is_asked
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/spec.yaml").write_text("resources:\n  gpus: 1.0\n")
    (tmp_path / "asking.yaml").write_text("resources: {gpus: 1}\n")
    (tmp_path / "plain.yaml").write_text("resources:\n  gpus: 0.0\n  # gpus: 1\n")
    main, commands = setting_up
    sys.argv += flags.split()
    main()
    main()
    assert [command[-1] for command in commands].count(".[gpu]") == is_asked


def test_a_venv_of_an_unsupported_python_is_replaced(setting_up, tmp_path):
    main, commands = setting_up
    main.__globals__["run"]()
    (tmp_path / ".venv" / "pyvenv.cfg").write_text("home = /usr/bin\nversion = 3.15.0\n")
    main()
    assert commands[1][:4] == [sys.executable, "-m", "venv", "--clear"]


def test_an_unsupported_python_gives_way_to_one_on_the_path(setting_up, monkeypatch):
    main, commands = setting_up
    main.__globals__["SUPPORTED"] = ("3.98", "3.97")
    monkeypatch.setattr(shutil, "which", {}.get)
    with pytest.raises(SystemExit, match=r"needs Python 3\.97 to 3\.98, not 3\.1"):
        main()
    monkeypatch.setattr(shutil, "which", {"python3.97": sys.executable}.get)
    main()
    assert commands[0][:3] == [sys.executable, "-m", "venv"]


def test_setting_up_can_begin_on_python_3_6():
    """That is `python3` on many clusters, which have a newer one under another name."""
    source = (ROOT / "scripts" / "prepare_venv.py").read_text()
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 6))))
    hints = [node.annotation for node in nodes if isinstance(node, ast.arg)]
    assert not any(isinstance(hint, ast.Subscript | ast.BinOp) for hint in hints)
    assert not re.search("__future__|capture_output|text=True|removeprefix|removesuffix", source)


def test_a_user_id_without_a_home_is_told_where_to_keep_trust(monkeypatch, capsys):
    pwd = pytest.importorskip("pwd")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in (
        "HOME",
        "XDG_CACHE_HOME",
        "XDG_DATA_HOME",
        "HARNESS_CACHE_DIR",
        "HARNESS_TRUST_DIR",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(trust, "_read", {})
    monkeypatch.setattr(trust, "_unwritable", set())
    trust.remember([("call", "mine:make")])
    assert "Set HARNESS_TRUST_DIR" in capsys.readouterr().err
    with compiling.locked(cache_root() / "compiled") as (can_keep, sentence):
        assert not can_keep and "HARNESS_CACHE_DIR" in sentence


@pytest.mark.system
def test_a_run_needs_no_home_folder_that_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "a-file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "a-file" / "home"))
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    with Command(tmp_path) as command:
        assert command.finish() == 0, command.output


def test_a_wandb_server_whose_certificate_python_cannot_check_counts_as_up(monkeypatch):
    def why_offline(url):
        settings = types.SimpleNamespace(mode="online", api_key="key", base_url=url)
        monkeypatch.setattr(wandb, "setup", lambda: types.SimpleNamespace(settings=settings))
        return connecting.why_offline.__wrapped__()

    with servers.answering(lambda path, body: (200, b"")) as url:
        assert why_offline(url.replace("http:", "https:")) is None  # The handshake fails.
    assert why_offline(url) == f"{url} does not answer"


@pytest.mark.system
def test_rays_logs_are_kept_where_no_link_can_be_made(train, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("The file system has no links.")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    result = train(local=False)
    assert result.status == "finished"
    assert list(result.folder.glob("logs/**/raylet.out"))
