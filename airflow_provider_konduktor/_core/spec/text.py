"""Turn a value into the text that a pod receives."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Self

from airflow_provider_konduktor._core.shell.values import Piece, Value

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
    """Text that holds the values of templates. `pieces` tells them from what the author wrote around them."""

    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> Self:
        pieces = tuple(pieces)
        spliced = cls("".join(each if isinstance(each, str) else each.text for each in pieces))
        spliced.pieces = pieces
        return spliced

    @property
    def values(self) -> list[Value]:
        return [each for each in self.pieces if isinstance(each, Value)]

    @property
    def escaped(self) -> str:
        """The text for a variable or an argument, where Kubernetes expands $(NAME) and halves $$."""
        return "".join(each if isinstance(each, str) else escape_dollars(each.text) for each in self.pieces)


class XComText(Spliced):
    """Text that is one whole XCom."""


def escape_dollars(text: str) -> str:
    return text.replace("$", "$$")
