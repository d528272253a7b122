"""Drives each stand-in player with Unity's `mlagents-envs` and with our adapter, and compares.

Both give the same seed, parameters and actions. Run it when the protocol's code changes.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mlagents_peer import scripted_action
from unity_tools import PLAYERS, command_line, run_peer

from envs.seeding import derive_seed
from envs.unity.scene import Entry, Scene
from envs.unity.settings import Settings

SEED, STEPS = 7, 300
# Ours, and the call on Unity's channel that says the same.
PARAMETERS: dict[str, tuple[Any, str, list[Any]]] = {
    "constant": (2.5, "set_float_parameter", [2.5]),
    "uniform": ({"uniform": [0.5, 3]}, "set_uniform_sampler_parameters", [0.5, 3]),
    "gaussian": ({"gaussian": [1, 0.1]}, "set_gaussian_sampler_parameters", [1, 0.1]),
    "ranges": (
        {"ranges": [[1, 2], [4, 8]]},
        "set_multirangeuniform_sampler_parameters",
        [[[1, 2], [4, 8]]],
    ),
}
# The game, its arguments, and the kind of each parameter.
CASES: list[tuple[str, list[str], dict[str, str]]] = [
    ("balance", ["--steps", "15"], {"mass": "ranges", "scale": "gaussian"}),
    ("balance", [], {"mass": "uniform", "scale": "constant"}),
    ("maze", [], {}),
    ("maze", ["--package", "2.3.0"], {}),
    *[("maze", ["--camera", kind], {}) for kind in ("floats", "grey", "stacked", "mapped")],
    ("recall", [], {}),
    ("relay", [], {}),
    ("duel", [], {}),
]


def action_for(step: int, entry: Entry) -> Any:
    """Return the scripted action of an agent, in the form that our adapter takes."""
    kind = entry.behaviour
    continuous, discrete = scripted_action(step, entry.unity_id, kind.continuous, kind.branches)
    if kind.continuous and kind.branches:
        return {"continuous": continuous, "discrete": discrete}
    return discrete if kind.branches else continuous


def in_unitys_form(values: np.ndarray) -> np.ndarray:
    """Return an observation as `mlagents-envs` gives it: floats, with channels first."""
    values = values / np.float32(255) if values.dtype == np.uint8 else values
    return values.transpose(2, 0, 1) if values.ndim == 3 else values


def play(settings: Settings, kinds: dict[str, str]) -> tuple[list[Any], dict[str, Any], Any]:
    """Play scripted actions, and return the rewards and endings, observations and statistics."""
    scene = Scene(settings)
    scene.channels.set_parameters({name: PARAMETERS[kind][0] for name, kind in kinds.items()})
    rows, arrays, entries = [], {}, scene.reset()
    for step in range(STEPS):
        for entry in entries:
            key = f"{step} {entry.behaviour.full_name} {entry.unity_id} {entry.done}"
            rows.append([key, entry.reward, entry.group_reward, entry.group, entry.truncated])
            seen = entry.observation
            for name, values in (seen if isinstance(seen, dict) else {"obs_0": seen}).items():
                if not (entry.done and name == "action_mask"):
                    arrays[f"{key} {name}"] = in_unitys_form(values)
        entries = scene.step({e.agent: action_for(step, e) for e in entries if not e.done})
    scene.close()
    return rows, arrays, scene.channels.statistics.values()


def compare(python: str, game: str, args: list[str], kinds: dict[str, str], folder: Path) -> str:
    """Play one case on both sides, and return a line that starts with `same` or `DIFFERENT`."""
    settings = Settings(str(PLAYERS / game), args, seed=SEED, log_folder=str(folder))
    rows, arrays, statistics = play(settings, kinds)
    calls = {}
    for name, kind in kinds.items():
        _, method, arguments = PARAMETERS[kind]
        seeds = [] if kind == "constant" else [derive_seed(SEED, name)]
        calls[name] = method, arguments + seeds
    if "2.3.0" in args:
        # Release 1.1.0 knows only the new order of axes, so it plays the same game in that form.
        settings = Settings(str(PLAYERS / game), seed=SEED)
    peer = run_peer(python, "play", settings, folder, steps=STEPS, parameters=calls)
    if sorted(rows) != sorted(peer["rows"]):
        return "DIFFERENT rewards, groups or endings"
    with np.load(folder / "peer.npz") as theirs:
        if set(theirs.files) != set(arrays):
            return "DIFFERENT sensors or masks"
        for key, values in arrays.items():
            if values.shape != (other := theirs[key]).shape or not np.allclose(
                values, other, 0, 1e-6
            ):
                return f"DIFFERENT at {key}"
    totals: dict[str, Any] = {"Balance/Mass": np.mean, "Balance/Falls": np.sum}
    if any(not np.isclose(statistics[k], totals[k](v)) for k, v in peer["statistics"].items()):
        return "DIFFERENT statistics"
    # The players log the engine's settings and the parameters that reached them.
    heard = [sorted(log.read_text().splitlines()[1:]) for log in folder.glob("*.log")]
    if len(heard) != 2 or heard[0] != heard[1]:
        return "DIFFERENT side channels"
    endings = [row for row in rows if row[0].endswith("True")]
    cut_short = sum(row[-1] for row in endings)
    return f"same: {len(rows):,} entries, {len(endings):,} endings, {cut_short:,} cut short"


def main() -> int:
    python = command_line(__doc__).parse_args().python
    results = []
    for game, args, kinds in CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(python, game, args, kinds, Path(folder)))
        print(f"{' '.join([game, *args, *kinds.values()]):45}{results[-1]}", flush=True)
    return int(any(result.startswith("DIFFERENT") for result in results))


if __name__ == "__main__":
    sys.exit(main())
