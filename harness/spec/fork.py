"""Writes into a spec which fork of Melting Pot it plays, so that every process finds the same."""

from collections.abc import Sequence
from pathlib import Path

from envs.meltingpot import forks
from envs.meltingpot.names import SUBSTRATES
from harness.spec.draft import Draft, Setting


def pin_fork(draft: Draft, folder: Path | None, settings: Sequence[Setting]) -> None:
    """Set `env.fork` in place, if Python would find a fork. `folder` is that of the spec's file.

    A stated fork stays, unless a flag's `python_path` has one, or a stored run's has moved.
    """
    env = draft.get("env")
    if not isinstance(env, dict) or not isinstance(env.get("fork") or "", str):
        return
    is_substrate = not env.keys().isdisjoint({"substrate", "config", "scenario"})
    listed = [each for each in draft.get("python_path") or [] if isinstance(each, str)]
    folders: list[str | Path] = [*listed, Path.cwd(), *filter(None, [folder])]
    if not (is_substrate or _may_use_melting_pot(str(env.get("factory")), folders)):
        return
    flagged = {setting.path for setting in settings}
    if not (stated := env.get("fork")):
        found = forks.find(folders) or (forks.edited_installation() if is_substrate else None)
    elif ("env", "fork") in flagged:
        found = stated
    elif "format_version" in draft.data and not forks.locate(stated):
        found = forks.find(folders) or forks.edited_installation() or stated
    else:
        found = forks.find(listed if ("python_path",) in flagged else []) or stated
    if not found:
        return
    env["fork"] = found
    name, package = env.get("substrate"), forks.locate(found)
    is_new = package and name not in SUBSTRATES and str(name).isidentifier()
    if package and is_new and (package / "configs" / "substrates" / f"{name}.py").is_file():
        env["config"] = env.get("config") or f"{forks.NAME}.configs.substrates.{name}"
        del env["substrate"]


def _may_use_melting_pot(factory: str, folders: Sequence[str | Path]) -> bool:
    """Return whether a factory is named after Melting Pot, or is the user's own code."""
    top = factory.replace(":", ".").partition(".")[0]
    names = (top, f"{top}.py") if top.isidentifier() and top != "envs" else ()
    is_users = any(Path(folder, name).exists() for folder in folders for name in names)
    return is_users or forks.NAME in factory.lower()
