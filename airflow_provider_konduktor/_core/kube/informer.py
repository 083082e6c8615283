"""List and watch one kind of object in a namespace, and share the result, as a client-go informer does.

A triggerer may wait for hundreds of jobs in one namespace, and a watch for each would load the API server.
An `Informer` keeps one watch and a cache of its objects. Each handler subscribes to a key, such as a JobSet's
name, and receives only the objects with that key.
"""

import asyncio
import contextvars
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, Protocol, TypeVar, cast

from airflow_provider_konduktor._core.kube.client import Client, parse_json
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")
# Pages are small so that parsing one does not block the event loop for long.
PAGE_SIZE = 100


@dataclass(frozen=True)
class WatchSpec:
    """Says which objects to watch, and how to index them.

    Attributes:
        keys: Returns the keys under which an object is delivered to handlers.
        labels: A label selector.
        fields: A field selector.
        selectors_for: Returns the `labels` or `fields` that select one key's objects, where possible.
    """

    kind: str
    keys: Callable[[Object], Iterable[str]]
    labels: str = ""
    fields: str = ""
    selectors_for: Callable[[str], dict[str, Any]] | None = None

    @classmethod
    def by_name(cls, kind: str) -> "WatchSpec":
        """Return a spec whose key is the object's name."""
        return cls(kind, _name_key, selectors_for=lambda name: {"fields": f"metadata.name={name}"})

    def narrowed(self, key: str) -> "WatchSpec":
        """Return a spec that asks the server only for this key's objects, where that is possible."""
        return replace(self, **self.selectors_for(key)) if self.selectors_for else self


def _name_key(item: Object) -> list[str]:
    return [item["metadata"]["name"]]


def one_key(item: Object) -> list[str]:
    """Put every object under the empty key, for a handler that wants them all."""
    return [""]


class EventHandler(Protocol):
    """Receives an informer's events. The methods run on the informer's task, so they must not block."""

    def on_object(self, item: Object, gone: bool) -> None:
        """Take an object that was added or changed, or the last state of one that is `gone`."""

    def on_synced(self) -> None:
        """Note that the list or the watch has succeeded."""

    def on_error(self, error: Exception, fatal: bool) -> None:
        """Note that the watch has failed. The informer retries unless the error is `fatal`."""


class Informer:
    """Keeps a cache of the objects that a `WatchSpec` selects, and passes each change to its handlers."""

    def __init__(self, client: Client, spec: WatchSpec, namespace: str) -> None:
        self._client = client
        self._spec = spec
        self._namespace = namespace
        self._handlers: dict[str, list[EventHandler]] = {}
        self._last_item: Object = {}
        self._task: asyncio.Task[None] | None = None
        self._reset()

    def _reset(self) -> None:
        self._items: dict[str, Object] = {}
        self._uids: defaultdict[str, set[str]] = defaultdict(set)
        self._derived: dict[object, Any] = {}
        self._version: str | None = None
        self._synced = False
        self._error: Exception | None = None
        self._retry_forbidden_until = -math.inf

    @contextmanager
    def subscribe(self, key: str, handler: EventHandler) -> Iterator[None]:
        """Send this key's current objects to `handler`, and then every change until the block ends.

        The first subscriber starts the watch, and the last one to leave stops it.
        """
        if self._task is None or self._task.done():
            self._reset()
            # Without an empty context, the watch's log records would go to the first subscriber's task log.
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._handlers.setdefault(key, []).append(handler)
        try:
            for uid in self._uids.get(key, ()):
                handler.on_object(self._items[uid], gone=False)
            if self._synced:
                handler.on_synced()
            elif self._error:
                handler.on_error(self._error, fatal=False)
            yield
        finally:
            self._handlers[key].remove(handler)
            if not self._handlers[key]:
                del self._handlers[key]
            if not self._handlers and self._task:
                self._task.cancel()
                self._task = None
                self._reset()

    def derive(self, compute: Callable[[Collection[Object]], T]) -> T:
        """Return `compute` of all the objects. The result is cached until any object changes."""
        if compute not in self._derived:
            self._derived[compute] = compute(self._items.values())
        return cast(T, self._derived[compute])

    def by_key(self) -> dict[str, list[Object]]:
        """Return all the objects under each of their keys, with the most recently changed last."""
        return self.derive(self._grouped)

    def _grouped(self, items: Collection[Object]) -> dict[str, list[Object]]:
        grouped = defaultdict(list)
        for item in items:
            for key in self._spec.keys(item):
                grouped[key].append(item)
        return dict(grouped)

    async def _run(self) -> None:
        try:
            while True:
                await retrying(math.inf)(self._list_and_watch)
                # The pause prevents a busy loop if the server ends every watch immediately.
                await asyncio.sleep(0.2)
        except Exception as error:
            self._report_error(error, fatal=True)

    async def _list_and_watch(self) -> None:
        try:
            if self._version is None:
                async with self._client.opening_watches:
                    await self._list()
            await self._watch()
        except ApiError as error:
            # The version is too old, or too new for a server that was restored from a backup, so list again.
            # An ApiError with no status is retried.
            if error.status == 410 or "Too large resource version" in str(error):
                self._version = None
                raise ApiError(str(error)) from None
            if error.status == 403 and time.monotonic() < self._retry_forbidden_until:
                self._report_error(error, fatal=False)
                raise ApiError(str(error)) from None
            if error.retryable:
                self._report_error(error, fatal=False)
            raise

    async def _list(self) -> None:
        spec = self._spec
        list_all = partial(self._client.list, retry_timeout=0, page_size=PAGE_SIZE, transform=self._compact)
        items, self._version = await list_all(spec.kind, self._namespace, spec.labels, fields=spec.fields)
        for uid in self._items.keys() - {item["metadata"]["uid"] for item in items}:
            self._publish(self._items[uid], gone=True)
        for item in items:
            self._publish(item, gone=False)
        self._report_synced()

    async def _watch(self) -> None:
        """Watch from the last version seen, so that a pod deleted in between still reports its last state."""
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": self._spec.labels,
            "fieldSelector": self._spec.fields,
            "resourceVersion": self._version,
            "timeoutSeconds": timings.watch_timeout,
        }
        path = await self._client.path(self._spec.kind, self._namespace)
        async with aclosing(self._client.stream(path, params, timings.watch_timeout * 1.25)) as chunks:
            async with self._client.opening_watches:
                await anext(chunks)
            # The Role works, so a later 403 most likely means that it is being recreated. That 403 is retried
            # for a while, because it would otherwise fail every subscriber.
            self._retry_forbidden_until = time.monotonic() + timings.watch_timeout + timings.api_retry_timeout
            self._report_synced()
            unfinished = b""
            while chunk := await _next_chunk(chunks):
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(parse_json(line))

    def _apply(self, event: Object) -> None:
        item = event["object"]
        if event["type"] == "ERROR":
            message = f"The watch of {self._spec.kind}s ended: {item.get('message')}"
            raise ApiError(message, item.get("code", 500))
        self._version = item["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._publish(self._compact(item), gone=event["type"] == "DELETED")

    def _compact(self, item: Object) -> Object:
        """Return the object in a form that shares memory with its previous version, or with the last object.

        The jobs of a sweep are nearly identical, and so are the pods of a job.
        """
        item["metadata"].pop("managedFields", None)
        similar = self._items.get(item["metadata"]["uid"], self._last_item)
        self._last_item = cast(Object, reuse_equal_parts(item, similar))
        return self._last_item

    def _publish(self, item: Object, gone: bool) -> None:
        self._derived.clear()
        uid = item["metadata"]["uid"]
        if old := self._items.pop(uid, None):
            for key in self._spec.keys(old):
                self._uids[key].discard(uid)
                if not self._uids[key]:
                    del self._uids[key]
        if not gone:
            self._items[uid] = item
        for key in self._spec.keys(item):
            if not gone:
                self._uids[key].add(uid)
            for handler in self._handlers.get(key, ()):
                try:
                    handler.on_object(item, gone)
                except Exception as error:  # One handler's error must not fail the other handlers.
                    handler.on_error(error, fatal=True)

    def _report_synced(self) -> None:
        if not self._synced:
            self._synced = True
            for handler in list(chain(*self._handlers.values())):
                handler.on_synced()

    def _report_error(self, error: Exception, fatal: bool) -> None:
        self._synced, self._error = False, error
        for handler in list(chain(*self._handlers.values())):
            handler.on_error(error, fatal)


def reuse_equal_parts(new: Any, old: Any) -> Any:
    """Return a value equal to `new` that reuses the equal parts of `old`.

    The values then share objects, so neither may be changed afterwards.
    """
    if new == old:
        return old
    if isinstance(new, dict) and isinstance(old, dict):
        keys = old if old.keys() == new.keys() else new
        return {key: reuse_equal_parts(new[key], old.get(key)) for key in keys}
    if isinstance(new, list) and isinstance(old, list):
        return list(map(reuse_equal_parts, new, chain(old, repeat(None))))
    return new


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """Return the next chunk, or b"" if the stream has ended or broken.

    A broken connection is worth reporting only if reconnecting fails too.
    """
    try:
        return await anext(chunks, b"")
    except ApiError:
        return b""
