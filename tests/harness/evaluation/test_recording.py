"""Trajectories leave a worker in pieces, and make the same file however they are cut."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from harness.evaluation import decisions, worker
from harness.store import trajectories
from harness.store.evaluations import evaluations_in
from harness.store.storage import Storage
from harness.store.trajectories import Piece, TrajectoryFile
from tests.games import Scripted, make_script
from tests.support import game
from tests.support.stored_runs import copy_stored


@pytest.mark.parametrize("kind", ["", "commons-harvest"])
def test_small_pieces_leave_during_the_episode_and_make_the_same_table(
    cli, tmp_path, monkeypatch, kind
):
    run = copy_stored(tmp_path / "run", kind)

    def recorded():
        flags = ["--observations", "--episodes", 3, "--max-length", 20, "--local"]
        assert cli("evaluate", run, *flags)[0] == 0
        return evaluations_in(run)[-1].folder / "own.parquet"

    whole = parquet.read_table(recorded())
    rows_by_reply = []
    play_on = worker.EvalActor.play_on

    def counting(self):
        reply = play_on(self)
        tables = [pa.ipc.open_stream(piece.content).read_all() for piece in reply.decisions]
        rows_by_reply.append(sum(map(len, tables)))
        return reply

    monkeypatch.setattr(worker.EvalActor, "play_on", counting)
    monkeypatch.setattr(worker, "_REPLY_SECONDS", 0)
    monkeypatch.setattr(decisions, "_MOST_BYTES", 1)
    monkeypatch.setattr(trajectories, "_ROW_GROUP_BYTES", 1)
    file = recorded()
    assert parquet.read_table(file).equals(whole)
    assert max(rows_by_reply) <= len(whole) / 10 < sum(rows_by_reply) == len(whole)
    assert parquet.ParquetFile(file).num_row_groups > 20
    assert {path.suffix for path in file.parent.iterdir()} <= {"", ".json", ".jsonl", ".parquet"}


@pytest.mark.parametrize("most_bytes", [1, 2**20])
def test_a_row_has_all_that_its_agent_got_before_its_next_decision(
    train, evaluate, monkeypatch, most_bytes
):
    """The agents join late, decide at their own intervals, and leave early."""
    run = train(game("Scripted", length=12, agents=4) | {"stop.env_steps": 20}).folder
    monkeypatch.setattr(decisions, "_MOST_BYTES", most_bytes)
    evaluate(run, "--observations", "--episodes", 8)
    expected = []
    for episode in range(8):
        for agent, (first, every, last, _) in enumerate(make_script(episode, 12, 4)):
            for step in range(first, last, every):
                ticks = range(step + 1, min(step + every, last) + 1)
                reward = sum(Scripted.reward(agent, tick) for tick in ticks)
                seen = [agent, episode, step]
                expected.append((episode, step, f"a{agent}", seen, reward, step + every >= last))
    columns = ["episode", "step", "agent", "observation", "reward", "is_last"]
    table = parquet.read_table(evaluations_in(run)[0].folder / "own.parquet", columns=columns)
    assert sorted(tuple(row.values()) for row in table.to_pylist()) == sorted(expected)


def test_an_event_that_a_game_names_late_gets_its_column(train, evaluate):
    run = train({"env": f"{__name__}:Alarm", "stop.env_steps": 20}).folder
    evaluate(run, "--trajectories", "--episodes", 2, "--set", "env.args.at=4")
    table = parquet.read_table(evaluations_in(run)[0].folder / "own.parquet").to_pandas()
    assert list(table["event/alarm"]) == list(2.5 * (table["step"] == 3))


class Alarm(Scripted):
    def __init__(self, at=None):
        super().__init__(regular=True)
        self._at = at

    def step(self, action_dict):
        *result, infos = super().step(action_dict)
        if self._tick == self._at:
            infos = {agent: {"events": {"alarm": 2.5}} for agent in action_dict}
        return *result, infos


def test_pieces_are_put_in_order_with_all_columns_and_without_a_crashed_try(tmp_path):
    def piece(key, number, reward, **columns):
        table = pa.table({"action": [[1]], "reward": [reward], **columns})
        return Piece.of(table, key, number)

    file = TrajectoryFile(tmp_path)
    file.add(5, piece(0, 0, -1))
    file.forget(5)
    file.add(5, piece(0, 0, 4, **{"event/zap": [1.0]}))
    file.add(0, piece(0, None, 2))
    file.add(0, piece(1, 0, 1.5))
    file.add(0, piece(0, 1, 3))
    file.first_episodes = {0: 0, 5: 2}
    file.write([Storage(tmp_path / "a"), Storage(tmp_path / "b")], "own.parquet")
    file.close()
    assert parquet.read_table(tmp_path / "b" / "own.parquet").to_pydict() == {
        "episode": [0, 1, 1, 2],
        "action": [1] * 4,
        "reward": [1.5, 2, 3, 4],
        "event/zap": [0, 0, 0, 1],
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
