"""Finds a bot's model and puppeteer, and converts each model once into the user's cache."""

import contextlib
import functools
import hashlib
import importlib.util
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError
from safetensors import SafetensorError

from envs.cache import cache_root
from envs.errors import EnvSetupError
from envs.meltingpot import forks, imports
from envs.meltingpot.bots.network import BotNetwork
from envs.meltingpot.forks import Package

if TYPE_CHECKING:
    from envs.meltingpot.substrate import Substrate

NO_OP_BOT = "noop_bot"
_MODEL_FILE = "saved_model.pb"
# Raise it when a model would be converted differently.
_CONVERSION_VERSION = 1


@dataclass(frozen=True)
class Bot:
    """One of Melting Pot's trained bots."""

    name: str
    substrate: str
    roles: frozenset[str]
    # Its SavedModel's folder, within the folder of all models.
    model: Path
    # Returns the `Puppeteer` that gives a puppet its goals. None if the bot is no puppet.
    make_puppeteer: Any


def all_bots(package: Package | None = None) -> dict[str, Bot]:
    """Return Melting Pot's trained bots by name."""
    return _bots_in(package or forks.package(None))


@functools.cache
def _bots_in(package: Package) -> dict[str, Bot]:
    return {
        name: Bot(
            name,
            config.substrate,
            frozenset(config.roles),
            Path(*Path(config.model_path).parts[-2:]),
            config.puppeteer_builder,
        )
        for name, config in imports.module("configs.bots", package).BOT_CONFIGS.items()
    }


def may_be_bot(name: str) -> bool:
    """Return whether a name has the form of a bot's, which begins with its substrate's."""
    return name == NO_OP_BOT or (name.isidentifier() and "__" in name)


def are_present(names: Iterable[str], models: Path, package: Package | None = None) -> bool:
    """Return whether the folder has the models of all these bots."""
    return all(
        (models / folder / _MODEL_FILE).is_file() for folder in _model_folders(names, package)
    )


def why_unplayable(
    names: Iterable[str], models: Path, package: Package | None = None
) -> str | None:
    """Return the first of these bots' models that needs TensorFlow, if that is not installed."""
    for folder in _model_folders(names, package):
        found = network_in(models / folder)
        if isinstance(found, str) and not importlib.util.find_spec("tensorflow"):
            return (
                f"The model {folder.as_posix()} is not a known network, as {found}. "
                "To play it, run: pip install tensorflow"
            )
    return None


def why_not_on_device(names: Iterable[str], models: Path, substrate: "Substrate") -> str | None:
    """Return why the first of these bots that cannot play on a GPU cannot."""
    for name in sorted(set(names) - {NO_OP_BOT}):
        if (bot := all_bots(substrate.package)[name]).make_puppeteer:
            return f"{name} is a puppet, whose goals Python chooses at every step"
        network = network_in(models / bot.model)
        if (
            isinstance(network, str)
            or network.goal
            or not network.sees_by_tile
            or network.action_count != len(substrate.action_set)
        ):
            return f"{name} has an unusual network"
    return None


def network_in(folder: Path) -> BotNetwork | str:
    """Return the network of the SavedModel in `folder`, or why it is not a known one.

    Raise `EnvSetupError` if its file cannot be read.
    """
    file = folder / _MODEL_FILE
    try:
        status = file.stat()
        return _network_in(file, (status.st_mtime_ns, status.st_size))
    except (OSError, DecodeError) as error:
        raise EnvSetupError(
            f"The bot's model {file} does not load: {error}. Unpack Melting Pot's assets again."
        ) from None


def _model_folders(names: Iterable[str], package: Package | None) -> list[Path]:
    bots = all_bots(package)
    return sorted({bots[name].model for name in names if name != NO_OP_BOT})


@functools.lru_cache(maxsize=64)
def _network_in(file: Path, version: object) -> BotNetwork | str:
    content = file.read_bytes()
    name = f"{hashlib.sha256(content).hexdigest()[:32]}-{_CONVERSION_VERSION}.safetensors"
    converted = cache_root() / "bots" / "converted" / name
    with contextlib.suppress(OSError, SafetensorError):
        return BotNetwork.from_bytes(converted.read_bytes())
    # These load TensorBoard's schemas, which a converted model does without.
    from envs.meltingpot.bots.graph import UnknownModelError
    from envs.meltingpot.bots.recognition import recognise

    try:
        stored = recognise(content).to_bytes()
    except UnknownModelError as error:
        return str(error)
    with contextlib.suppress(OSError):  # Without a cache, each start converts it again.
        converted.parent.mkdir(parents=True, exist_ok=True)
        partial = converted.with_suffix(f".{uuid.uuid4().hex}")
        partial.write_bytes(stored)
        partial.replace(converted)
    return BotNetwork.from_bytes(stored)
