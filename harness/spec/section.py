"""The base class of a spec's blocks, and the field types that several blocks use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from envs.errors import suggest
from harness.spec.quantities import Count, Duration, Number, Text, show

PositiveCount = Annotated[Count, Field(gt=0)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]


class Section(BaseModel):
    """Base class of every block: immutable, with shorthands and with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            data = cls.from_shorthand(data)
        if not isinstance(data, dict):
            return data
        # An empty value stands for the default. An unknown key stays, so that pydantic reports it,
        # and its value becomes the suggestion that `problems.py` prints.
        known = {key: data[key] for key in cls.model_fields if data.get(key) is not None}
        unknown = {
            str(key): suggest(key, cls.model_fields) for key in data if key not in cls.model_fields
        }
        return {**cls.with_defaults(known), **unknown}

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        """Return the mapping that a bare value stands for, if the block has a shorthand."""
        return value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Return the unchecked block with the defaults that depend on its other keys."""
        return data


def without_nulls(data: Any) -> Any:
    """Return a mapping without its null values, so that `key: null` removes an entry."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None}


def one_of(*choices: str) -> AfterValidator:
    """Return a validator that accepts these choices in any case, and gives them in lower case."""

    def check(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"{show(value)} is not known. {suggest(value, choices)}")
        return value.lower()

    return AfterValidator(check)


def is_reference(value: object) -> bool:
    """Return whether a value is text of the form `module:name`."""
    module, _, name = value.partition(":") if isinstance(value, str) else ("", "", "")
    return all(part.isidentifier() for part in [*module.split("."), *name.split(".")])


def check_reference(value: str) -> str:
    """Return `value` if it has the form `module:name`, or raise `ValueError`."""
    if not is_reference(value):
        raise ValueError(
            f"must have the form module:name, like my_game:make_env, not {show(value)}."
        )
    return value


# The name of a user's function or class, as `module:name`.
Reference = Annotated[Text, AfterValidator(check_reference)]
