"""Turn a value into the text that a pod receives."""

import json
from collections.abc import Mapping, Sequence


def as_text(value: object) -> str:
    """Text stays as it is, a map or a list becomes JSON, and anything else is printed."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Mapping | Sequence):
        return json.dumps(value, ensure_ascii=False, default=_json_fallback)
    return str(value)


def _json_fallback(value: object) -> object:
    # The XComs of a mapped task arrive as a lazy sequence, not as a list.
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else str(value)
