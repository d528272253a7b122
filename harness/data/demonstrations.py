"""An expert's recorded play as a `Fragment`: from Unity's `.demo` files, or from `evaluate`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from envs import sent
from envs.errors import EnvSetupError
from envs.unity.demos import Recording, read_demo
from harness.data.trajectories import Fragment, concatenate, join, labels, positions
from harness.errors import InputError
from harness.policy import spaces
from harness.policy.description import (
    AGENT_INDEX,
    PREVIOUS_ACTION,
    PREVIOUS_REWARD,
    TEAM,
    PolicyDescription,
    preference_inputs,
)
from harness.policy.spaces import Part
from harness.spec.blocks.preferences import draw_preferences
from harness.store.formats import Arrays

_SUFFIXES = (".demo", ".parquet")
_MOST_BYTES = 2 * 2**30
_HOW = "Record them with Unity's Demonstration Recorder, or with `evaluate RUN --observations`."


def check(path: str) -> None:
    """Raise `InputError` unless there are demonstrations at `path`, and Unity's can be read."""
    for file in files_at(path):
        if file.suffix.lower() == ".demo":
            _recording(file)


def load(path: str, description: PolicyDescription) -> Fragment:
    """Return all the decisions at `path` as a policy's experience, or raise `InputError`.

    A sequence is an episode. The steps have only `action`, `reward` and `tick`.
    """
    readers = {".demo": _from_demo, ".parquet": _from_table}
    return join([readers[file.suffix.lower()](file, description) for file in files_at(path)])


def files_at(named: str) -> list[Path]:
    """Return the files of the demonstrations that a spec names, or raise `InputError`."""
    path = Path(sent.local(named))
    members = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [each for each in members if each.suffix.lower() in _SUFFIXES and each.is_file()]
    if not files:
        problem = "has no .demo or .parquet file" if path.is_dir() else "is no such file"
        raise InputError(f"{path} {problem if path.exists() else 'does not exist'}. {_HOW}")
    if sum(file.stat().st_size for file in files) > _MOST_BYTES:
        raise InputError(f"{path} has more than 2 GB of demonstrations. Use fewer.")
    return files


def _recording(file: Path) -> Recording:
    try:
        return read_demo(file)
    except (EnvSetupError, OSError) as error:
        raise InputError(str(error)) from None


def _from_demo(file: Path, description: PolicyDescription) -> Fragment:
    recording = _recording(file)
    behaviour = recording.behaviour
    codec = description.codec()
    parts = spaces.observation_parts(behaviour.observation_space, sum(behaviour.branches))
    recorded = _shapes(parts), behaviour.continuous, behaviour.branches
    if recorded != (_shapes(description.observations), codec.continuous, codec.branches):
        shapes = ", ".join("×".join(map(str, each)) for each in _shapes(description.observations))
        raise InputError(
            f"{file} was recorded with {behaviour.describe()}, but the game has observations "
            f"{shapes}, {codec.continuous} continuous actions and branches {codec.branches}. "
            "Record it again."
        )
    stacked = spaces.stack_observations(parts, recording.observations).values()
    inputs = {
        part.name: _as_dtype(values, part)
        for part, values in zip(description.observations, stacked, strict=True)
    }
    by_kind = {"numbers": recording.continuous, "choices": recording.discrete}
    actions = codec.encode_parts([by_kind[part.kind] for part in description.actions])
    ends = np.union1d(np.flatnonzero(recording.done), [len(actions) - 1])
    fragment = _fragment(
        description,
        inputs,
        {"action": np.roll(actions, -1, axis=0), "reward": np.roll(recording.rewards, -1)},
        np.diff(ends, prepend=-1) - 1,
        (recording.done & ~recording.cut_short)[ends],
        np.full(len(ends), len(description.agents)),
    )
    if not fragment.agent_steps:
        raise InputError(f"{file} has no decision in it. Record it again.")
    return fragment.select(np.flatnonzero(fragment.sequences["length"]))


def _from_table(file: Path, description: PolicyDescription) -> Fragment:
    """Return the focal players' decisions. An episode's last observation stands for the next."""
    import pandas as pd

    actions = [part.name.replace("observation", "action", 1) for part in description.actions]
    names = [*(part.name for part in description.observations), *actions]
    try:
        table = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise InputError(f"{file} is damaged: {error}. Record it again.") from None
    if lacking := [n for n in [*names, "is_focal", "episode", "agent", "reward"] if n not in table]:
        raise InputError(f"{file} has no column {lacking[0]}, which this game needs. {_HOW}")
    table = table[table["is_focal"]].dropna(subset=names)
    sizes = [part.size for part in (*description.observations, *description.actions)]
    for name, size in zip(names, sizes, strict=True):
        table = table[table[name].map(np.size) == size]
    if table.empty:
        raise InputError(f"{file} has no agent with this policy's observations and actions.")
    table = table.sort_values(["episode", "agent"], kind="stable")
    agents = table["agent"].to_numpy(str)
    lengths = np.bincount(labels(table["episode"].to_numpy(), agents))
    firsts = lengths.cumsum() - lengths
    rows = np.repeat(firsts, lengths + 1)
    rows += np.minimum(positions(lengths + 1), np.repeat(lengths - 1, lengths + 1))

    def column(name: str) -> np.ndarray:
        return np.array(table[name].tolist()).reshape(len(table), -1)[rows]

    inputs = {
        part.name: column(part.name).astype(part.dtype).reshape(-1, *part.shape)
        for part in description.observations
    }
    steps = {"action": description.codec().encode_parts(list(map(column, actions)))}
    steps["reward"] = column("reward")[:, 0].astype(np.float32)
    indices = {agent: index for index, agent in enumerate(description.agents)}
    own = np.array([indices.get(agent, len(indices)) for agent in agents[firsts]])
    return _fragment(description, inputs, steps, lengths, np.ones(len(lengths), bool), own)


def _fragment(
    description: PolicyDescription,
    inputs: Arrays,
    steps: Arrays,
    lengths: np.ndarray,
    terminated: np.ndarray,
    agents: np.ndarray,
) -> Fragment:
    """Return a fragment that has all of the network's inputs. The last three are [sequences]."""
    ticks = positions(lengths + 1)
    previous = np.roll(steps["action"], 1, axis=0)
    previous[ticks == 0] = description.codec().no_action
    further = {
        AGENT_INDEX: np.repeat(agents, lengths + 1),
        PREVIOUS_ACTION: previous,
        PREVIOUS_REWARD: (np.roll(steps["reward"], 1) * (ticks > 0)).astype(np.float32)[:, None],
        TEAM: np.arange(len(ticks)),
    }
    # The expert stands for every preference, so each episode is given a draw.
    seeds = range(len(lengths))
    drawn = [preference_inputs(draw_preferences(description.preferences, n)) for n in seeds]
    further |= {name: each.repeat(lengths + 1, 0) for name, each in concatenate(drawn).items()}
    return Fragment(
        {name: (inputs | further)[name] for name in description.input_names},
        steps | {"tick": ticks},
        {"length": lengths, "terminated": terminated, "agent": agents},
        None,
        description.network.sequence_length,
    )


def _shapes(parts: Sequence[Part]) -> list[tuple[int, ...]]:
    return [part.shape for part in parts if part.kind != "mask"]


def _as_dtype(values: np.ndarray, part: Part) -> np.ndarray:
    """Return a sensor's values as the game sends them, which may be with another compression."""
    if values.dtype == part.dtype:
        return values
    scaled = (values * 255).round() if part.kind == "pixels" else values / 255
    return scaled.astype(part.dtype)
