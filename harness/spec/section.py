"""What every block of a spec has in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from envs.errors import suggest
from harness.spec.quantities import Count, Duration, Number, Text, show

PositiveCount = Annotated[Count, Field(gt=0)]
PositiveDuration = Annotated[Duration, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            data = cls.from_shorthand(data)
        if not isinstance(data, dict):
            return data
        # An empty value stands for the default. An unknown key stays, with its nearest name.
        known = {key: data[key] for key in cls.model_fields if data.get(key) is not None}
        unknown = {
            str(key): suggest(key, cls.model_fields) for key in data if key not in cls.model_fields
        }
        return {**cls.with_defaults(known), **unknown}

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        """The mapping that a bare value stands for, where the section allows one."""
        return value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Adds the defaults that depend on other keys."""
        return data


def one_of(*choices: str) -> AfterValidator:
    def check(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"{show(value)} is not known. {suggest(value, choices)}")
        return value.lower()

    return AfterValidator(check)


def _check_reference(value: str) -> str:
    module, _, name = value.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
        raise ValueError(
            f"must have the form module:name, like my_game:make_env, not {show(value)}."
        )
    return value


Reference = Annotated[Text, AfterValidator(_check_reference)]
