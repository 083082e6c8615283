"""Turn a value into the text that a pod receives."""

import json
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView

# Jinja's map and select give iterators.
SEVERAL = (Sequence, Iterator, Set, ValuesView)


def as_text(value: object) -> str:
    """Text stays as it is, a map or a list becomes JSON, and anything else is printed."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, (Mapping, *SEVERAL)):
        return json.dumps(value, ensure_ascii=False, default=_json_fallback)
    return str(value)


def _json_fallback(value: object) -> object:
    # The XComs of a mapped task arrive as a lazy sequence, not as a list.
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, SEVERAL) else str(value)


class Spliced(str):
    """Text into which a template or an XCom put a `$`.

    In a variable, a command or an argument, Kubernetes expands $(NAME) and halves $$. `escaped` keeps that
    from the values that were put in, and leaves it to what the author wrote around them.
    """

    escaped: str

    @classmethod
    def of(cls, text: str, escaped: str) -> str:
        if text == escaped:
            return text
        spliced = cls(text)
        spliced.escaped = escaped
        return spliced


def escape_dollars(text: str) -> str:
    return text.replace("$", "$$")
