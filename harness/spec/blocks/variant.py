"""The keys that change a Melting Pot substrate, in the `env` block or in a lesson."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
)

from envs.meltingpot.variant import map_rows
from harness.errors import InputError
from harness.spec.quantities import Count, OneOrMany, Text
from harness.spec.section import Section, without_nulls
from harness.spec.yaml_text import read_text


def _read_map(value: Any) -> str:
    """Return a map's text: from text of several lines, a list of rows, or a file's path."""
    if isinstance(value, list) and all(isinstance(row, str) for row in value):
        value = "\n".join([*value, ""])
    if not isinstance(value, str):
        raise ValueError("must be the rows of a map, each in quotes, or the path of a text file.")
    if "\n" not in value:
        try:
            value = read_text(Path(value), "a map")
        except InputError as error:
            raise ValueError(
                f"{error} Name a text file, or write the map after `map: |`."
            ) from None
    if not (rows := map_rows(value)):
        raise ValueError("is empty. Draw a map, or leave it out.")
    return "".join(f"{row.rstrip()}\n" for row in rows)


def _without_null_members(value: Any) -> Any:
    value = without_nulls(value)
    return {k: without_nulls(v) for k, v in value.items()} if isinstance(value, dict) else value


class VariantSpec(Section):
    """The changes to a substrate that leave its players as they are, so a lesson can make them."""

    map: Annotated[str, BeforeValidator(_read_map)] | None = None
    # In env steps. Some substrates also end at random before that.
    max_length: Annotated[Count, Field(gt=0, le=10**6)] | None = None
    # Arguments by `Component`, or by `object/Component`.
    components: (
        Annotated[dict[Text, dict[Text, Any]], BeforeValidator(_without_null_members)] | None
    ) = None
    # These parts of an action do nothing. The action space keeps its size.
    disabled_actions: Annotated[list[Text], OneOrMany] | None = None
