"""Settings as small immutable values that print, compare and round-trip through JSON."""

import dataclasses
import difflib
import inspect
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self


class Value:
    """Base of every setting. In JSON a value is an object whose `type` is its class's name."""

    _types: ClassVar[dict[str, type["Value"]]] = {}

    def __init_subclass__(cls) -> None:
        Value._types[cls.__name__.lower()] = cls

    def to_dict(self) -> dict[str, Any]:
        """This value as plain data. A function or a data set is recorded as `{"opaque": ...}`."""
        if dataclasses.is_dataclass(self):
            fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        else:
            fields = vars(self)
        return {"type": type(self).__name__} | {k: _plain(v) for k, v in fields.items()}

    def to_json(self) -> str:
        """This value as JSON text, which `from_json` reads."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. `type` may be left out when it is this class."""
        if not isinstance(data, Mapping):
            raise ValueError(f"{cls.__name__} is read from a mapping, not from {data!r}.")
        fields = dict(data)
        name = str(fields.pop("type", cls.__name__))
        concrete = {key: kind for key, kind in Value._types.items() if not inspect.isabstract(kind)}
        kinds = {key: kind for key, kind in concrete.items() if issubclass(kind, cls)}
        if name.lower() not in kinds:
            raise ValueError(unknown("type", name, [kind.__name__ for kind in kinds.values()]))
        kind = kinds[name.lower()]
        if dataclasses.is_dataclass(kind):
            check_keys(
                f"{kind.__name__} setting", fields, [f.name for f in dataclasses.fields(kind)]
            )
        try:
            return kind(**{key: _revive(key, value) for key, value in fields.items()})
        except TypeError as error:
            raise ValueError(f"Cannot make {kind.__name__} from {fields}: {error}") from error

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The inverse of `to_json`."""
        return cls.from_dict(json.loads(text))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, name: str, value: Any) -> None:
        """Normalises a field of a frozen value while it is being made."""
        object.__setattr__(self, name, value)

    def _check_integer(self, name: str, low: int, high: int | None = None) -> None:
        value = getattr(self, name)
        self._set(name, whole_number(f"{type(self).__name__}({name}={value!r})", value, low, high))

    def _check_fraction(self, name: str) -> None:
        value = getattr(self, name)
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Real)
            or not 0 < float(value) <= 1
        ):
            raise ValueError(
                f"{type(self).__name__}({name}={value!r}): pass a fraction above 0 and at most 1."
            )
        self._set(name, float(value))


def _plain(value: Any) -> Any:
    if isinstance(value, Value):
        return value.to_dict()
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) in (tuple, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return {"opaque": type(value).__name__}


def _revive(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_revive(name, item) for item in value)
    if not isinstance(value, Mapping):
        return value
    if "opaque" in value:
        raise ValueError(f"{name} was a {value['opaque']}, which JSON cannot hold: set it in code.")
    if "type" in value:
        return Value.from_dict(value)
    return {key: _revive(name, item) for key, item in value.items()}


def whole_number(given_as: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`value` as an `int` from `low` to `high`. An error begins with `given_as`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < low or (high is not None and value > high):
        span = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{given_as}: pass a whole number {span}.")
    return int(value)


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one that is."""
    known = list(known)
    lowered = {candidate.lower(): candidate for candidate in known}
    near = [lowered[match] for match in difflib.get_close_matches(str(name).lower(), lowered, n=1)]
    hint = (
        f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known) or 'nothing'}."
    )
    return f"Unknown {what} {name!r}. {hint}"


def check_keys(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Refuses the first of `given` that is not among `known`."""
    known = list(known)
    for name in given:
        if name not in known:
            raise ValueError(unknown(what, name, known))
