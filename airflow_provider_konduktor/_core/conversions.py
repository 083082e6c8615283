"""Small conversions that every part of the engine needs."""

import base64
import functools
import json
import zlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")


def duration(seconds: float) -> str:
    """Return a length of time as kubectl shows it, such as 2m05s."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def known_keys(dataclass: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of stored JSON that are fields of `dataclass`.

    A newer version of the provider may have stored more, as when the triggerer is upgraded first.
    """
    return {field.name: data[field.name] for field in fields(dataclass) if field.name in data}


def from_annotation(kind: type[T], item: Mapping[str, Any], name: str) -> T | None:
    """Return the JSON in an object's annotation as `kind`, or None if it is missing or invalid."""
    text = item["metadata"].get("annotations", {}).get(name)
    try:
        return _adapter(kind).validate_json(text) if text else None  # type: ignore[arg-type]
    except ValidationError:
        return None


def from_json(kind: type[T], data: object) -> T:
    """Return what `asdict` made of a dataclass as that dataclass again, with those nested in it."""
    return _adapter(kind).validate_python(data)  # type: ignore[arg-type, no-any-return]


def pack(value: object) -> str:
    """Return compressed JSON, in the form that a Secret's `data` takes."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


_adapter = functools.cache(TypeAdapter)
