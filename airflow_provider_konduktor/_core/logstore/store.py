"""What is asked of a log store, and how a long answer is fetched a page at a time."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.logstore.endpoint import StoreEndpoint
from airflow_provider_konduktor.exceptions import ClusterError

SECOND = 10**9
# By default Loki refuses a query of over 721 hours.
LONGEST_QUERY = 30 * 86400 * SECOND
# A node's clock may differ from ours by this much.
SKEW = 300 * SECOND


class Scheme(NamedTuple):
    """What one kind of collector calls a line's fields."""

    namespace: str
    pod: str
    container: str
    node: str


@dataclass(frozen=True)
class Query:
    """Fields that equal a value, that match a pattern whole or do not, and a pattern within the line."""

    equal: Mapping[str, str]
    like: Mapping[str, str] = field(default_factory=dict)
    unlike: Mapping[str, str] = field(default_factory=dict)
    text: str = ""


class Span(NamedTuple):
    """In nanoseconds of Unix time. `end` is not in it."""

    start: int
    end: int

    @classmethod
    def last(cls, seconds: float) -> "Span":
        now = time.time_ns()
        return cls(max(now - int(seconds * SECOND), 0), now + SKEW)

    def pieces(self) -> Iterator["Span"]:
        for start in range(self.start, self.end, LONGEST_QUERY):
            yield Span(start, min(start + LONGEST_QUERY, self.end))


class Entry(NamedTuple):
    time: int
    text: str
    fields: Mapping[str, str]


def quoted(text: str) -> str:
    """Both query languages take Go's strings, of which JSON's are a part."""
    return json.dumps(text, ensure_ascii=False)


class LogStore(ABC):
    """Each method raises ClusterError."""

    title: ClassVar[str]
    usual_schemes: ClassVar[tuple[Scheme, ...]]
    page_size: ClassVar[int]

    def __init__(self, place: StoreEndpoint, client: Client) -> None:
        self._place = place
        self._client = client
        self.schemes = list(dict.fromkeys(each._replace(**dict(place.fields)) for each in self.usual_schemes))

    def __str__(self) -> str:
        return f"{self.title} at {self._place.url}"

    @abstractmethod
    def _request(self, query: Query, span: Span, limit: int, last: bool) -> tuple[str, dict[str, Any]]:
        """The path and parameters that ask for the first or the `last` entries."""

    @abstractmethod
    def _headers(self) -> dict[str, str]: ...

    @abstractmethod
    def _entries(self, body: bytes) -> Iterator[Entry]: ...

    async def _fetch(self, query: Query, span: Span, limit: int, last: bool = False) -> list[Entry]:
        try:
            body = await self._place.get(
                self._client, *self._request(query, span, limit, last), self._headers()
            )
            return sorted(self._entries(body), key=lambda entry: entry.time)
        except ClusterError as error:
            raise ClusterError(f"Cannot query {self}. {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ClusterError(f"{self} does not answer as {self.title} does. Check log_store_url.") from None

    async def edge(self, query: Query, span: Span, last: bool) -> Entry | None:
        """The first entry, or the last."""
        for piece in sorted(span.pieces(), reverse=last):
            if found := await self._fetch(query, piece, 1, last):
                return found[0]
        return None

    async def pages(self, query: Query, span: Span) -> AsyncIterator[list[Entry]]:
        """Every entry once, in order of time. A page never ends among entries that share an instant."""
        for start, end in span.pieces():
            while len(page := await self._fetch(query, Span(start, end), self.page_size)) >= self.page_size:
                start = page[-1].time
                if page[0].time < start:
                    yield [entry for entry in page if entry.time < start]
                else:
                    yield await self._instant(query, start)
                    start += 1
            yield page

    async def _instant(self, query: Query, at: int) -> list[Entry]:
        limit = self.page_size * 5
        while len(found := await self._fetch(query, Span(at, at + 1), limit)) >= limit:
            limit *= 5
        return found
