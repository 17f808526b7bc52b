"""Turns the small objects in schedules' records and operators' requests into JSON, and back.

Anyone who may write the Lease may have written them, so each field is checked by its type.
"""

import types
import typing
from typing import Any, TypeVar

import attrs

T = TypeVar("T")

_LAST_MOMENT = 200_000_000_000_000  # In the year 8307. A later time could overflow a datetime.


def is_number(value: object) -> bool:
    """Whether `value` can be a count, or a time in milliseconds since the epoch."""
    return type(value) is int and 0 <= value < _LAST_MOMENT


def to_json(instance: Any) -> dict[str, Any]:
    """The fields of an attrs instance, without those that have their default value."""
    return attrs.asdict(instance, filter=lambda field, value: value != field.default)


def from_json(kind: type[T], stored: object) -> T | None:
    """An instance of the attrs class `kind`, or `None` if a field is missing or of the wrong type.

    A field that may be `None` holds a nested attrs instance, and is `None` if that is garbled.
    """
    if not isinstance(stored, dict):
        return None
    values: dict[str, Any] = {}
    for field in attrs.fields(typing.cast(Any, kind)):
        value = stored.get(field.name, field.default)
        if isinstance(field.type, types.UnionType):
            value = from_json(typing.get_args(field.type)[0], value)
        elif not (is_number(value) if field.type is int else type(value) is field.type):
            return None
        values[field.name] = value
    return kind(**values)
