"""Values whose fields pydantic validates, with errors that name the field."""

import dataclasses
import functools
import os
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from jaxdist.values import Value, check_keys


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def _local_folder(value: Any) -> Any:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(path, str) and (not path or "://" in path):
        raise ValueError("it takes the path of a local or mounted folder")
    return path


LocalFolder = Annotated[str, pydantic.BeforeValidator(_local_folder)]
Number = pydantic.BeforeValidator(_not_boolean)
AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Number, pydantic.Field(ge=1)]
Natural = Annotated[int, Number, pydantic.Field(ge=0)]
Positive = Annotated[float, Number, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Number, pydantic.Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Number, pydantic.Field(ge=0, le=1)]
Fraction = Annotated[float, Number, pydantic.Field(gt=0, le=1)]


def value_of(kind: type[Value], *also: Any) -> pydantic.PlainValidator:
    """Accepts an instance of `kind`, its mapping, its class's name, or one of `also`."""

    def validate(value: Any) -> Any:
        if isinstance(value, kind) or any(value is allowed for allowed in also):
            return value
        if isinstance(value, str | Mapping):
            return kind.from_dict({"type": value} if isinstance(value, str) else value)
        raise ValueError(f"it takes an instance of {kind.__name__}")

    return pydantic.PlainValidator(validate)


def validate(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the type `annotation`."""
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise ValueError(f"{name}={value!r:.200}: {reason}.") from None


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


class Validated(Value):
    """Base of dataclasses whose annotations are enforced."""

    def __post_init__(self) -> None:
        hints = _hints(type(self))  # type: ignore[arg-type]
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is not field.default:
                self._set(field.name, validate(field.name, value, hints[field.name]))

    def _check_order(self, lower: str, upper: str) -> None:
        low, high = getattr(self, lower), getattr(self, upper)
        if None not in (low, high) and low > high:
            raise ValueError(f"{lower}={low} is above {upper}={high}: swap them, or change one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Validated):
    """Base of keyword-only dataclasses that users write by hand or in files."""

    def __new__(cls, **fields: Any) -> Self:
        check_keys(f"{cls.__name__} setting", fields, [f.name for f in dataclasses.fields(cls)])
        return super().__new__(cls)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)
