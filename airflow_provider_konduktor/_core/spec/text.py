"""This module turns a value into the text that a pod receives."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Self

from airflow_provider_konduktor._core.shell.values import Piece, Value

# Jinja's map and select give iterators.
LIST_LIKE = (Sequence, Iterator, Set, ValuesView)


def as_text(value: object) -> str:
    """Return text unchanged, a map or a list as JSON, and anything else as `str` prints it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, (Mapping, *LIST_LIKE)):
        return json.dumps(value, ensure_ascii=False, default=_json_fallback)
    return str(value)


def _json_fallback(value: object) -> object:
    # The XComs of a mapped task arrive as a lazy sequence, not as a list.
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, LIST_LIKE) else str(value)


class TemplatedText(str):
    """Text that contains template values, which `pieces` keeps apart from the author's own text."""

    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> Self:
        pieces = tuple(pieces)
        text = cls("".join(each if isinstance(each, str) else each.text for each in pieces))
        text.pieces = pieces
        return text

    @property
    def values(self) -> list[Value]:
        return [each for each in self.pieces if isinstance(each, Value)]

    @property
    def escaped(self) -> str:
        """Return the text with $ doubled in its values, for a field in which Kubernetes expands $(NAME)."""
        return "".join(each if isinstance(each, str) else escape_dollars(each.text) for each in self.pieces)


class XComText(TemplatedText):
    """Text that consists of exactly one XCom's value."""


def escape_dollars(text: str) -> str:
    """Double each $, so that Kubernetes does not expand $(NAME) or turn $$ into $."""
    return text.replace("$", "$$")
