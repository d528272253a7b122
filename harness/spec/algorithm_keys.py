"""Lets one spec serve algorithms whose keys differ, as `--algo`, phases and sweeps need.

Built-in algorithms know each other's keys. Those of any other are known only from the spec.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.spec.blocks.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, settings_class
from harness.spec.draft import Draft
from harness.spec.yaml_text import KeyPath


def note_replaced(before: Draft, after: Draft) -> None:
    """Add to `after.spare_keys` what was written for an algorithm that a setting has replaced.

    That algorithm is not imported, since nobody has been asked to trust it.
    """
    names = {path: name for path, _, name in _blocks(after)}
    for path, block, name in _blocks(before):
        if names.get(path, name) != name and name.lower() not in ALGORITHMS:
            after.spare_keys |= set(block)


def note_rivals(drafts: Sequence[Draft]) -> None:
    """Add to each phase's `spare_keys` those of the algorithms of other phases and of trials."""
    names = [name for draft in drafts for name in swept_names(draft)]
    names += [name for draft in drafts for _, _, name in _blocks(draft) if len(drafts) > 1]
    others = [name for name in names if name.lower() not in ALGORITHMS]
    for draft in drafts:
        draft.spare_keys |= {key for name in others for key in settings_class(name).model_fields}


def swept_names(draft: Draft) -> list[str]:
    """Return the names of the algorithms that a sweep chooses from."""
    axes = draft.get("sweep", "parameters")
    names: list[Any] = []
    for key, axis in axes.items() if isinstance(axes, dict) else ():
        if str(key).endswith("algorithm.name"):
            choices = axis.get("choices") if isinstance(axis, dict) else axis
            names += choices if isinstance(choices, list) else [choices]
    return [name for name in names if isinstance(name, str)]


def drop_spare(draft: Draft) -> None:
    """Move the `spare_keys` that a block's algorithm lacks from the data to `dropped_keys`."""
    for path, block, name in _blocks(draft) if draft.spare_keys else ():
        for key in draft.spare_keys & block.keys() - settings_class(name).model_fields.keys():
            if block.pop(key) is not None:
                draft.dropped_keys |= {(*path, key)}


def _blocks(draft: Draft) -> Iterator[tuple[KeyPath, dict[str, Any], str]]:
    """Yield each `algorithm` block's path and keys, and the name of its algorithm."""
    overrides = draft.get("policies", "overrides")
    patterns = overrides if isinstance(overrides, dict) else ()
    top_level = DEFAULT_ALGORITHM
    for path in [("algorithm",), *(("policies", "overrides", p, "algorithm") for p in patterns)]:
        given = draft.get(*path)
        block = given if isinstance(given, dict) else {"name": given}
        name = str(block.get("name") or top_level)
        top_level = name if len(path) == 1 else top_level
        yield path, block, name
