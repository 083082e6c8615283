"""Define queries that work on any log store, and fetch long results a page at a time."""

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
MAX_QUERY_SPAN = 30 * 86400 * SECOND
# A node's clock may differ from ours by this much.
SKEW = 300 * SECOND

# A request consists of a path, query parameters and headers.
Request = tuple[str, dict[str, Any], dict[str, str]]


class Scheme(NamedTuple):
    """The names that one kind of log collector gives to a line's fields."""

    namespace: str
    pod: str
    container: str
    node: str


@dataclass(frozen=True)
class Query:
    """Selects log entries. Each mapping is keyed by a field's name.

    Attributes:
        equal: The values that fields must have.
        like: Regular expressions that whole fields must match.
        unlike: Regular expressions that whole fields must not match.
        text: A regular expression to search for in the line.
    """

    equal: Mapping[str, str]
    like: Mapping[str, str] = field(default_factory=dict)
    unlike: Mapping[str, str] = field(default_factory=dict)
    text: str = ""


class Span(NamedTuple):
    """A range of Unix time in nanoseconds, which excludes `end`."""

    start: int
    end: int

    @classmethod
    def last(cls, seconds: float) -> "Span":
        """Return the span of the last `seconds`, with room for a node whose clock is ahead."""
        now = time.time_ns()
        return cls(max(now - int(seconds * SECOND), 0), now + SKEW)

    def split(self) -> Iterator["Span"]:
        """Yield consecutive parts that are each short enough for one query."""
        for start in range(self.start, self.end, MAX_QUERY_SPAN):
            yield Span(start, min(start + MAX_QUERY_SPAN, self.end))


class Entry(NamedTuple):
    """One log line, with its Unix time in nanoseconds and the fields that the collector added."""

    time: int
    text: str
    fields: Mapping[str, str]


class LogStore(ABC):
    """A client for one log store. Its queries raise ClusterError when they fail.

    Attributes:
        schemes: The field names to try, which are those of the usual collectors with the user's overrides.
    """

    title: ClassVar[str]
    default_schemes: ClassVar[tuple[Scheme, ...]]
    page_size: ClassVar[int]

    def __init__(self, endpoint: StoreEndpoint, client: Client) -> None:
        self._endpoint = endpoint
        self._client = client
        schemes = (scheme._replace(**dict(endpoint.fields)) for scheme in self.default_schemes)
        self.schemes = list(dict.fromkeys(schemes))

    def __str__(self) -> str:
        return f"{self.title} at {self._endpoint.url}"

    @abstractmethod
    def _request(self, query: Query, span: Span, limit: int, last: bool) -> Request:
        """Return the request for the first `limit` entries, or for the `last` ones."""

    @abstractmethod
    def _parse(self, body: bytes) -> Iterator[Entry]: ...

    async def _fetch(self, query: Query, span: Span, limit: int, last: bool = False) -> list[Entry]:
        try:
            body = await self._endpoint.get(self._client, *self._request(query, span, limit, last))
            return sorted(self._parse(body), key=lambda entry: entry.time)
        except ClusterError as error:
            raise ClusterError(f"Cannot query {self}. {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ClusterError(f"{self} does not answer as {self.title} does. Check log_store_url.") from None

    async def find_one(self, query: Query, span: Span, last: bool) -> Entry | None:
        """Return the first matching entry, or the `last` one, or None if nothing matches."""
        for part in sorted(span.split(), reverse=last):
            if entries := await self._fetch(query, part, 1, last):
                return entries[0]
        return None

    async def pages(self, query: Query, span: Span) -> AsyncIterator[list[Entry]]:
        """Yield every matching entry once, in pages and in order of time.

        A query can resume only from a time, so a page never ends between entries with the same timestamp.
        """
        for start, end in span.split():
            while len(page := await self._fetch(query, Span(start, end), self.page_size)) >= self.page_size:
                start = page[-1].time
                if page[0].time < start:
                    yield [entry for entry in page if entry.time < start]
                else:
                    yield await self._entries_at(query, start)
                    start += 1
            yield page

    async def _entries_at(self, query: Query, timestamp: int) -> list[Entry]:
        """Return all the entries with exactly this timestamp, however many there are."""
        limit = self.page_size * 5
        while len(entries := await self._fetch(query, Span(timestamp, timestamp + 1), limit)) >= limit:
            limit *= 5
        return entries
