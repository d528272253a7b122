"""Writes down what `key_order` sorts at the start of each episode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envs.meltingpot.compiled.blueprint.layout import Layout
from envs.meltingpot.compiled.component import Level, layers_with
from envs.meltingpot.compiled.config import Updater, Vocabulary, check_limit
from envs.meltingpot.compiled.world import MAX_ENTRIES, MAX_LETTERS, MAX_TEXTS, fill_list


class _Entry(NamedTuple):
    """The fields of `world.ENTRY`."""

    value: int
    text: int
    band: int = 0
    first_rival: int = 0
    rivals: int = 0
    own: int = 0


class _Texts(list[bytes]):
    def add(self, *texts: str) -> int:
        """Return the number of the first of these. The others follow it."""
        self.extend(text.encode() for text in texts)
        return len(self) - len(texts)


def write_entries(
    tables: np.ndarray,
    level: Level,
    layout: Layout,
    vocabulary: Vocabulary,
    updaters: Sequence[Updater],
    spawn_groups: Sequence[str],
) -> None:
    """Fill in the `orders` of a `level` record, and the texts that they are sorted by."""
    texts = _Texts()

    def by_text(values: Mapping[str, int]) -> list[_Entry]:
        return [_Entry(value, texts.add(text)) for text, value in values.items()]

    orders: dict[str, list[Any]] = {
        "updaters": list(_updaters(updaters, texts)),
        "keys": by_text(vocabulary.keys),
        "players": by_text({name: player for player, name in layout.avatar_ids.items()}),
        "spawn_groups": by_text({name: vocabulary.groups[name] for name in spawn_groups}),
        "layers": list(_layers(level, layout, vocabulary, texts)),
    }
    for name, entries in orders.items():
        check_limit(len(entries), MAX_ENTRIES, name.replace("_", " "))
        fill_list(tables["orders"][name], entries)
    letters = np.frombuffer(b"".join(texts), np.uint8)
    check_limit(len(texts), MAX_TEXTS, "names whose order depends on the seed")
    check_limit(len(letters), MAX_LETTERS, "letters in the names whose order depends on the seed")
    fill_list(tables["text_ends"], list(itertools.accumulate(map(len, texts))))
    tables["letters"][: len(letters)] = letters


def _updaters(updaters: Sequence[Updater], texts: _Texts) -> Iterator[_Entry]:
    priorities = sorted({each.priority for each in updaters}, reverse=True)
    for index, updater in enumerate(updaters):
        band, among = priorities.index(updater.priority), updater.among
        if among:
            # Lua numbers such updaters in the order of their states, and the number is in the name.
            stem = updater.name.rpartition("#")[0]
            text = texts.add(*(f"{stem}#{number}" for number in range(len(among))))
            first = texts.add(*among)
            own = first + among.index(updater.states[0])
            yield _Entry(index, text, band, first, len(among), own)
        else:
            yield _Entry(index, texts.add(updater.name), band)


def _layers(
    level: Level, layout: Layout, vocabulary: Vocabulary, texts: _Texts
) -> Iterator[_Entry]:
    """From the bottom up: the level's layers, each prefab's by its components, and the top ones."""
    lowest = [each for each in level.layers if each not in level.top_layers]
    lowest = layers_with(lowest, **vocabulary.layers_under)
    # Entries with one text keep their order.
    blank = texts.add("")
    yield from (_Entry(vocabulary.layers[layer], blank) for layer in lowest)
    placed = {*lowest, *level.top_layers}
    for band, prefab in enumerate(layout.prefabs, 1):
        for component, layers in prefab.own_layers.items():
            if new := [each for each in dict.fromkeys(layers) if each not in placed]:
                text = texts.add(component)
                yield from (_Entry(vocabulary.layers[layer], text, band) for layer in new)
        placed.update(*prefab.own_layers.values())
    top = len(layout.prefabs) + 1
    yield from (_Entry(vocabulary.layers[layer], blank, top) for layer in level.top_layers)
