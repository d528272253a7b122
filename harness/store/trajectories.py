"""`<scenario>.parquet`: an evaluation's decisions, written in bounded memory.

Workers play many episodes at once, and a later episode may bring a new column. So pieces go to a
nameless file as they come, and from there into the Parquet file in the order of the episodes.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet

from harness.store.storage import Storage, writing

# Encoding a row group of images takes about ten times its size in memory.
_ROW_GROUP_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Piece:
    """Some rows of one episode, compressed."""

    # Tells the episodes of a batch apart while they are played.
    key: int
    # Only an episode's last piece has its number within the batch.
    number: int | None
    content: bytes
    # The columns of actions that have a list of one number in every row.
    single_actions: frozenset[str]

    @classmethod
    def of(cls, table: pa.Table, key: int, number: int | None) -> Self:
        """Return the piece for a table that has every column but `episode`."""
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
            stream.write_table(table)
        singles = frozenset(
            name
            for name, column in zip(table.column_names, table.columns, strict=True)
            if name.startswith("action") and pa.types.is_list(column.type)
            if compute.list_value_length(column).unique().to_pylist() == [1]
        )
        return cls(key, number, sink.getvalue().to_pybytes(), singles)


class _Place(NamedTuple):
    offset: int
    size: int


class TrajectoryFile:
    """Gathers the pieces of one match's batches, and then writes them as one table."""

    def __init__(self, folder: Path) -> None:
        """The pieces wait in `folder`, as the system's temporary folder may be in memory."""
        self._folder = folder
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._pieces = tempfile.TemporaryFile(dir=folder, prefix=".")  # noqa: SIM115
        # By batch and key: an episode's pieces, and its number within the batch.
        self._places: dict[tuple[int, int], list[_Place]] = {}
        self._numbers: dict[tuple[int, int], int] = {}
        self._schema = pa.schema([("episode", pa.int64())])
        self._single_actions: frozenset[str] | None = None
        # By batch: the number of its first episode, once all batches are done.
        self.first_episodes: dict[int, int] = {}

    def add(self, batch: int, piece: Piece) -> None:
        """Keep a piece of the batch that begins with this episode."""
        place = _Place(self._pieces.tell(), len(piece.content))
        with writing(self._folder):
            self._pieces.write(piece.content)
            self._pieces.flush()
        self._places.setdefault((batch, piece.key), []).append(place)
        if piece.number is not None:
            self._numbers[batch, piece.key] = piece.number
        schemas = [self._schema, pa.ipc.open_stream(piece.content).schema]
        self._schema = pa.unify_schemas(schemas, promote_options="permissive")
        if self._single_actions is None:
            self._single_actions = piece.single_actions
        self._single_actions &= piece.single_actions

    def forget(self, batch: int) -> None:
        """Drop what a batch has sent, as it is to be played again."""
        self._places = {key: places for key, places in self._places.items() if key[0] != batch}
        self._numbers = {key: number for key, number in self._numbers.items() if key[0] != batch}

    @property
    def is_empty(self) -> bool:
        """Whether no episode has been recorded."""
        return not self._numbers

    def write(self, storages: Sequence[Storage], name: str) -> None:
        """Write the Parquet file into each of the folders."""
        first, *others = storages
        schema = self._finished([]).schema
        with (
            first.replacing(name) as file,
            parquet.ParquetWriter(file, schema, compression="zstd") as writer,
        ):
            for tables in self._row_groups():
                writer.write_table(self._finished(tables))
        for storage in others:
            with storage.replacing(name) as copy, (first.root / name).open("rb") as original:
                shutil.copyfileobj(original, copy)

    def close(self) -> None:
        """Delete the pieces."""
        with contextlib.suppress(OSError):  # On a full disk, it tries its last write again.
            self._pieces.close()

    def _row_groups(self) -> Iterator[list[pa.Table]]:
        numbers = {key: self.first_episodes[key[0]] + n for key, n in self._numbers.items()}
        group: list[pa.Table] = []
        size = 0
        for key in sorted(numbers, key=numbers.__getitem__):
            for place in self._places[key]:
                self._pieces.seek(place.offset)
                table = pa.ipc.open_stream(self._pieces.read(place.size)).read_all()
                group.append(table.add_column(0, "episode", [np.full(len(table), numbers[key])]))
                if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
                    yield group
                    group, size = [], 0
        if group:
            yield group

    def _finished(self, tables: list[pa.Table]) -> pa.Table:
        """Return the tables as one, with the columns and types of the whole file.

        An action that is always one number becomes a plain column.
        """
        tables = [self._schema.empty_table(), *tables]
        table = pa.concat_tables(tables, promote_options="permissive")
        for index, name in enumerate(table.column_names):
            if name.startswith("event/"):
                table = table.set_column(index, name, table[name].fill_null(0))
            elif name in (self._single_actions or ()):
                table = table.set_column(index, name, table[name].combine_chunks().flatten())
        return table
