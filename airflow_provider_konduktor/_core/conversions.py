"""Small conversions that every part of the engine needs."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any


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
