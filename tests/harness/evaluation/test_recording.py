"""Trajectories leave a worker in pieces, and make the same file however they are cut."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from harness.evaluation import decisions, worker
from harness.store import trajectories
from harness.store.evaluations import evaluations_in
from harness.store.storage import Storage
from harness.store.trajectories import Piece, TrajectoryFile
from tests.support.stored_runs import copy_stored


@pytest.mark.parametrize("kind", ["", "commons-harvest"])
def test_small_pieces_leave_during_the_episode_and_make_the_same_table(
    cli, tmp_path, monkeypatch, kind
):
    run = copy_stored(tmp_path / "run", kind)

    def recorded():
        flags = ["--observations", "--episodes", 3, "--max-length", 10, "--local"]
        assert cli("evaluate", run, *flags)[0] == 0
        return evaluations_in(run)[-1].folder / "own.parquet"

    whole = parquet.read_table(recorded())
    rows_by_reply = []
    play_on = worker.EvalWorker.play_on

    def counting(self):
        reply = play_on(self)
        tables = [pa.ipc.open_stream(piece.content).read_all() for piece in reply.decisions]
        rows_by_reply.append(sum(map(len, tables)))
        return reply

    monkeypatch.setattr(worker.EvalWorker, "play_on", counting)
    monkeypatch.setattr(worker, "REPLY_SECONDS", 0)
    monkeypatch.setattr(decisions, "_MOST_BYTES", 1)
    monkeypatch.setattr(trajectories, "_ROW_GROUP_BYTES", 1)
    file = recorded()
    assert parquet.read_table(file).equals(whole)
    assert max(rows_by_reply) <= len(whole) / 10 < sum(rows_by_reply) == len(whole)
    assert parquet.ParquetFile(file).num_row_groups > 20
    assert {path.suffix for path in file.parent.iterdir()} <= {"", ".json", ".jsonl", ".parquet"}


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
