"""Tests whether the deterministic mode favours a player's slot, in games that treat slots alike.

Random players play the opening of many episodes. Friedman's test then asks whether slots differ in
reward or in any behaviour. As a control, the same counts with one slot raised by a fifth must fail.
"""

import collections
import json
import sys
from pathlib import Path

import numpy as np
from scipy import stats

from envs.meltingpot.events import count_events
from envs.meltingpot.lua_engine import LuaEpisode
from envs.meltingpot.substrate import Substrate

GAMES = ("clean_up", "externality_mushrooms__dense")
EPISODES, ENV_STEPS = 150, 200
OUT = Path(__file__).resolve().parents[2] / "results/reference/slot_fairness.json"


def play(name: str) -> dict[str, np.ndarray]:
    """Play a substrate at random, and return each measure's totals as [episodes, slots]."""
    substrate = Substrate(name)
    rng = np.random.default_rng(0)
    slots = len(substrate.agents)
    counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros((EPISODES, slots)))
    for episode in range(EPISODES):
        engine = LuaEpisode(substrate, seed=episode + 1, deterministic=True)
        for _ in range(ENV_STEPS):
            engine.advance(rng.integers(len(substrate.action_set), size=slots).tolist())
            counts["reward"][episode] += engine.rewards()
            for slot, events in count_events(engine.events()).items():
                for event, count in events.items():
                    counts[event][episode, slot] += count
    return {measure: table for measure, table in counts.items() if table.any(1).mean() > 0.5}


def p_value(table: np.ndarray) -> float:
    """Return the p-value of Friedman's test that the slots of `table` [episodes, slots] differ."""
    return round(float(stats.friedmanchisquare(*table.T).pvalue), 4)


def main() -> None:
    tables = {f"{game}/{name}": table for game in GAMES for name, table in play(game).items()}
    measured = {name: p_value(table) for name, table in tables.items()}
    control = {
        name: p_value(np.column_stack([table[:, 0] * 1.2, table[:, 1:]]))
        for name, table in tables.items()
    }
    threshold = 0.05 / len(tables)
    record = {"episodes": EPISODES, "threshold": threshold, "p": measured, "control_p": control}
    print(record)
    OUT.write_text(json.dumps(record, indent=1) + "\n")
    sys.exit(not min(control.values()) < threshold < min(measured.values()))


if __name__ == "__main__":
    main()
