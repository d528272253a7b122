"""Brings what older releases stored up to today's format, as it is read.

No other module knows about older formats, and no stored file is rewritten for its age. Each step
takes one file's plain data from its version to the next, in place. A step describes a format that
no longer changes, so it uses none of the code that writes today's.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from envs.meltingpot.names import SUBSTRATES

FORMAT_VERSION = 2

Data = dict[str, Any]
# A run's `source` is only compared with the user's file. A `translation` is an ML-Agents file's.
SpecKind = Literal["spec", "source", "translation"]
Kind = Literal[SpecKind, "arrays", "episode", "evaluation", "state", "summary"]


def upgrade(data: Data, kind: Kind, version: int) -> None:
    """Change the data of a file of this kind and version into today's, in place."""
    for older in range(version, FORMAT_VERSION):
        if step := _STEPS.get((older, kind)):
            step(data)


def upgrade_spec(data: Data, kind: SpecKind = "spec") -> None:
    """Upgrade a spec's file in place. One that states no version is today's."""
    version = data.get("format_version")
    if type(version) is int and 0 < version < FORMAT_VERSION:
        upgrade(data, kind, version)
        data["format_version"] = FORMAT_VERSION


def upgrade_runners(
    runners: Iterable[Data | None], version: int, decode: Callable[[str], Data]
) -> None:
    """Upgrade a checkpoint's games in play, in place. `decode` reads the text of a user's games."""
    for runner in filter(None, runners) if version == 1 else ():
        _runner_from_1(runner, decode)


# From version 1, which commits 85c2338 and d18833b wrote. The first lacks keys of the second.


def _arrays_from_1(notes: Data) -> None:
    notes["sha256"] = None
    if "from" in notes:
        notes |= {"member": "", "run_id": None, "others": []}
    if "env_steps" in notes:
        notes |= {"standard_error": None, "episodes": None, "window_since": 0}


def _episode_from_1(episode: Data) -> None:
    episode.setdefault("id", None)


def _evaluation_from_1(results: Data) -> None:
    """Say who played what, as far as that can be told, and keep only the best exploiter."""
    settings = results.setdefault("settings", [])
    changes = [
        setting
        for setting in settings
        if (key := setting.partition("=")[0]).partition(".")[0] == "env"
        and key not in ("env.path", "env.bots", "env.engine")
    ]
    # Nothing says whether this was the build of the training, so it counts as another.
    builds = [re.split(r"[=/\\]", each)[-1] for each in settings if each.startswith("env.path=")]
    game = {"name": builds[-1], "digest": None} if builds else None
    scenarios = results.get("scenarios", [])
    for entry in scenarios:
        if entry["scenario"] == "own" or entry["scenario"].startswith("own with "):
            named = ", ".join([*changes, *builds[-1:]])
            entry["scenario"] = f"own with {named}" if named else "own"
        methods = (entry.get("baselines") or {}).get("methods", {})
        if exploiters := [name for name in methods if name.startswith("exploiter_")]:
            methods["exploiter"] = max(methods.pop(name) for name in exploiters)
    baselines = {e["scenario"]: e["baselines"] for e in scenarios if e.get("baselines")}
    entries = [*scenarios, *results.get("line_ups", [])]
    limits = [round(e["length"]) for e in entries if 0 < e["episodes"] == e["cut_short"]]
    labels = results.get("runs") or [entry["run"] for entry in scenarios[:1]] or [""]
    results |= {
        "max_length": max(limits, default=None),
        "game_changes": [*changes, *builds[-1:]],
        "sides": [_side_from_1(results, index, label, game) for index, label in enumerate(labels)],
        "baseline_table": {"name": None, "baselines": baselines} if baselines else None,
    }


def _side_from_1(results: Data, index: int, label: str, game: Data | None) -> Data:
    env_steps = {} if index else results.get("env_steps", {})
    is_script = not env_steps and re.fullmatch(r"random|idle|[\w.]+:[\w.]+|\w+__\w+_\d+", label)
    weights = results["weights"]
    if index and "line_ups" in results and weights.isdecimal():
        weights = "latest"
    return {
        **dict.fromkeys(["place", "run_id", "checksum", "lesson", "code"]),
        "label": label,
        "weights": None if is_script else weights,
        "env_steps": env_steps,
        "changed_code": [],
        "game": game,
        "is_other_game": game is not None,
        "game_differences": [],
        "partners": None,
    }


def _runner_from_1(runner: Data, decode: Callable[[str], Data]) -> None:
    """Give Melting Pot's games and users' games one form, with the agents in one row of seats."""
    matchmaker, games = runner["matchmaker"], runner.pop("games")
    matchmaker["series"] = runner.pop("series")
    carried = {}
    for actors in (matchmaker["learners"], matchmaker["guests"]):
        for key, (generator, rows) in actors.items():
            actors[key], carried[key] = generator, rows
    play: Data = {"events": {}, "absences": {}, "memories": [], "rows": []}
    if isinstance(games, str):
        own = decode(games)["games"]
        episodes = {game: each.pop("episode") for game, each in enumerate(own) if "episode" in each}
        for game, episode in episodes.items():
            tracks = {agent: rows["number"] for agent, (rows, _) in episode["trajectories"].items()}
            own[game] |= episode["progress"] | {"tracks": tracks}
            own[game]["global_state"] = episode["global_state"]
        play["games"], matchmaker["is_fresh"] = own, [False] * len(own)
        totals = _users_seats_from_1(play, list(episodes.values()), carried)
    else:
        episodes, matchmaker["is_fresh"] = games["episodes"], games["is_fresh"].tolist()
        play["games"], totals = {}, []
        for game, episode in episodes.items():
            sums, count = episode["totals"], len(episode["players"])
            length = len(episode["history"]) // 2 // count
            play["games"][game] = episode["history"], np.column_stack([sums[0], episode["events"]])
            memories = {n: each[game * count :][:count] for n, each in games["memories"].items()}
            play["memories"].append({"seat": len(totals) + np.arange(count), **memories})
            totals += [(*each, length, 0) for each in sums.T]
            episode["traces"] = {
                memory: dict(zip(episode["players"], each, strict=True))
                for memory, each in episode["fading_sums"].items()
            }
    names = ("returns", "shaped_returns", "gains", "gain_times", "decisions", "earned")
    play["totals"] = dict(zip(names, np.reshape(totals, (-1, len(names))).T, strict=True))
    seats = [(each["traces"], agent) for each in episodes.values() for agent in each["players"]]
    play["traces"] = {
        memory: np.array([traces.get(memory, {}).get(agent, 0.0) for traces, agent in seats])
        for memory in {memory for traces, _ in seats for memory in traces}
    }
    kept = ("id", "seed", "lesson", "parameters", "matchup", "players")
    play["episodes"] = [
        {"game": game, "max_length": each.get("cut_at"), **{name: each[name] for name in kept}}
        for game, each in episodes.items()
    ]
    runner["play"] = play


def _users_seats_from_1(play: Data, episodes: list[Data], carried: dict[Any, Any]) -> list[Any]:
    """Add the agents' events, memories and waiting decisions to `play`, and return their totals."""
    agents = [(episode, agent) for episode in episodes for agent in episode["players"]]
    totals = []
    for seat, (episode, agent) in enumerate(agents):
        counts = episode["counts"][agent]
        for name, count in counts["behaviour"].items():
            empty = np.zeros(len(agents)), np.zeros(len(agents), bool)
            sums, are_named = play["events"].setdefault(name, empty)
            sums[seat], are_named[seat] = count, True
        if counts["steps_out_of_play"] is not None:
            play["absences"][seat] = counts["steps_out_of_play"]
        waiting, state = episode["trajectories"].get(agent, ({}, {}))
        names = ("reward", "shaped_reward", "gains", "gain_times", "agent_steps")
        totals.append((*(counts[name] for name in names), sum(waiting.get("rewards", ()))))
        memories = {"memory": state.get("rnn_state"), "previous_action": state.get("prev_action")}
        play["memories"].append(_block_of_one(seat, memories))
        for row in waiting.get("rows", ()):
            inputs, (action, logits, drawn), ticks, versions = carried[
                episode["players"][agent][1][1]
            ]
            columns = {**inputs, "action": action, "logits": logits, "drawn": drawn}
            columns |= {"tick": np.int32(ticks), "weight_version": np.int32(versions)}
            values = {name: each[row] for name, each in columns.items() if each is not None}
            values |= {"earned": 0.0, "memory": waiting["last_rnn_state"]}
            values["global_state"] = next(iter(waiting["global_states"]), None)
            play["rows"].append(_block_of_one(seat, values))
    return totals


def _block_of_one(seat: int, values: Data) -> Data:
    given = {"seat": seat, **values}.items()
    return {name: np.array([each]) for name, each in given if each is not None and np.size(each)}


def _spec_from_1(spec: Data) -> None:
    """Keep the spaces that it had, and drop the `keep` that was only the default."""
    phases = spec["phases"] if isinstance(spec.get("phases"), list) else []
    for phase in [spec, *phases]:
        if not (isinstance(phase, dict) and isinstance(env := phase.get("env"), dict)):
            continue
        if env.get("config") or env.get("substrate") not in (None, *SUBSTRATES):
            env.setdefault("observations", ["permitted"])
        # Only a run's own spec has its defaults filled in.
        if all(isinstance(phase.get(key), dict) for key in ("checkpoints", "faults", "resources")):
            if env.get("factory"):
                env.setdefault("find_masks", False)
            if phase["checkpoints"].get("keep") == 3:
                del phase["checkpoints"]["keep"]
            _resources_from_1(phase["resources"])


def _resources_from_1(resources: Data) -> None:
    """Deal the games out to one runner for each learner, where there were fewer runners."""
    learners = resources.get("learners") or int(resources.get("gpus", 0))
    if (runners := max(1, resources.get("runners", 2))) < learners:
        games = runners * resources.get("envs_per_runner", 1)
        resources |= {"runners": learners, "envs_per_runner": math.ceil(games / learners)}


def _state_from_1(state: Data) -> None:
    """Move a single curriculum from the top level to the named ones, and add the final window."""
    state.setdefault("descriptions", {})
    progress = state["progress"]
    curricula = progress.setdefault("curricula", {})
    keys = ("lesson", "lesson_episodes", "lesson_recent")
    single = {key: progress.pop(key) for key in keys if key in progress}
    if single.get("lesson") is not None:
        curricula[""] = single
    # When the lesson began is not known, so no earlier best weights can be said to belong to it.
    env_steps = progress["counters"]["env_steps"]
    since, recent = 0, progress["recent"]
    if curricula:
        newest = min(curricula.values(), key=lambda each: each["lesson_episodes"])
        since, recent = env_steps, newest["lesson_recent"]
    players = {player: _sums(rows[-20:]) for player, rows in recent.items() if rows}
    blocks = [{"since": since, "until": env_steps, "players": players}]
    progress["window"] = {"since": since, "until": env_steps, "longest_update": 0, "blocks": blocks}


def _sums(rows: list[Data]) -> Data:
    columns = {name: [row[name] for row in rows if name in row] for name in set().union(*rows)}
    returns = columns["return_per_capita"]
    return {
        "episodes": len(rows),
        "totals": {name: math.fsum(columns[name]) for name in sorted(columns)},
        "counts": {name: len(columns[name]) for name in sorted(columns)},
        "spread": math.dist(returns, [math.fsum(returns) / len(rows)] * len(rows)),
    }


def _summary_from_1(summary: Data) -> None:
    """Derive ids that every reading agrees on. What the run was made with is unknown."""
    attempts = summary.get("attempts", [])
    for attempt in attempts:
        origin = f"{attempt['started']} {summary.get('seed')} {attempt.get('command')}"
        attempt["id"] = hashlib.sha256(origin.encode()).hexdigest()[:32]
        attempt |= dict.fromkeys(["env_steps", "code", "game", "changes", "met", "parent"])
        attempt["partners"] = None
    summary["id"] = attempts[0]["id"] if attempts else None
    if summary.get("score"):
        summary["score"]["statistic"] = "iqm"
    for row in summary.get("runs", []):
        row["setting_id"] = None
    for means in [summary, *summary.get("runs", []), *summary.get("phases", [])]:
        is_one_run = "episodes" in means and "runs" not in means
        episodes = min(20, means["episodes"]) if is_one_run else None
        means |= {"return_standard_error": None, "return_episodes": episodes}


def _translation_from_1(source: Data) -> None:
    """Say `poca` where the translation had MAPPO on mean rewards in its place.

    The run's own spec stays as it is. This only keeps the difference from looking like an edit.
    """
    if "shaping" not in source:
        return
    for owner in [source, *source.get("policies", {}).get("overrides", {}).values()]:
        owner.pop("shaping", None)
        if owner.get("algorithm", {}).get("name") == "mappo":
            owner["algorithm"]["name"] = "poca"


_STEPS: dict[tuple[int, Kind], Callable[[Data], None]] = {
    (1, "arrays"): _arrays_from_1,
    (1, "episode"): _episode_from_1,
    (1, "evaluation"): _evaluation_from_1,
    (1, "spec"): _spec_from_1,
    (1, "state"): _state_from_1,
    (1, "summary"): _summary_from_1,
    (1, "translation"): _translation_from_1,
}
