"""One list-and-watch of a kind in a namespace, shared by every waiter."""

import asyncio
import contextvars
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import Any, Protocol, TypeVar

from airflow_provider_konduktor._core.kube.client import Client, parse
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.timings import timings

T = TypeVar("T")
# Few enough that parsing a page holds up nothing else.
PAGE_SIZE = 100


@dataclass(frozen=True)
class WatchSpec:
    """What to watch. A waiter subscribes by one of an object's `keys`.

    `only` gives the selectors for one key, where the server can tell its objects apart.
    """

    kind: str
    keys: Callable[[Object], Iterable[str]]
    labels: str = ""
    fields: str = ""
    only: Callable[[str], dict[str, Any]] | None = None

    @classmethod
    def by_name(cls, kind: str) -> "WatchSpec":
        return cls(
            kind,
            lambda item: [item["metadata"]["name"]],
            only=lambda name: {"fields": f"metadata.name={name}"},
        )

    def narrowed(self, key: str) -> "WatchSpec":
        return replace(self, **self.only(key)) if self.only else self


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
    def __init__(self, client: Client, spec: WatchSpec, namespace: str) -> None:
        self._items: dict[str, Object] = {}
        self._client = client
        self._spec = spec
        self._kind = spec.kind
        self._namespace = namespace
        self._handlers: dict[str, list[EventHandler]] = {}
        self._uids: defaultdict[str, set[str]] = defaultdict(set)
        self._digests: dict[object, Any] = {}
        self._latest: Object = {}
        self._version: str | None = None
        self._synced = False
        self._retry_forbidden_until = -math.inf
        self._error: Exception | None = None
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe(self, key: str, handler: EventHandler) -> Iterator[None]:
        """A late waiter gets the present state first. The watch ends with its last waiter."""
        if self._task is None or self._task.done():
            self._forget()
            # An empty context, or whatever the watch logs would go to its first waiter's task.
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
                self._forget()

    def digest(self, make: Callable[[Collection[Object]], T]) -> T:
        """What `make` gives for all the objects, kept until one of them changes."""
        if make not in self._digests:
            self._digests[make] = make(self._items.values())
        made: T = self._digests[make]
        return made

    def by_key(self) -> dict[str, list[Object]]:
        """Return all the objects under each of their keys, with the most recently changed last."""
        return self.digest(self._grouped)

    def _grouped(self, items: Collection[Object]) -> dict[str, list[Object]]:
        grouped = defaultdict(list)
        for item in items:
            for key in self._spec.keys(item):
                grouped[key].append(item)
        return dict(grouped)

    def _forget(self) -> None:
        self._digests.clear()
        self._items.clear()
        self._uids.clear()
        self._version, self._synced, self._error = None, False, None
        self._retry_forbidden_until = -math.inf

    async def _run(self) -> None:
        try:
            while True:
                await retrying(math.inf)(self._list_and_watch)
                # A server that ends every watch at once must not make us spin.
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
            # Too old a version, or too new for a server that was restored from a backup.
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
        items, self._version = await self._client.list(
            self._kind,
            self._namespace,
            spec.labels,
            retry_timeout=0,
            fields=spec.fields,
            page_size=PAGE_SIZE,
            keep=self._compact,
        )
        for uid in self._items.keys() - {item["metadata"]["uid"] for item in items}:
            self._publish(self._items[uid], gone=True)
        for item in items:
            self._publish(item, gone=False)
        self._report_synced()

    async def _watch(self) -> None:
        """It goes on from the last version, so the last state of a pod that went meanwhile still arrives."""
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": self._spec.labels,
            "fieldSelector": self._spec.fields,
            "resourceVersion": self._version,
            "timeoutSeconds": timings.watch_timeout,
        }
        path, rest = await self._client.path(self._kind, self._namespace), b""
        async with aclosing(
            self._client.stream(path, params, silence=timings.watch_timeout * 1.25)
        ) as chunks:
            async with self._client.opening_watches:
                await anext(chunks)
            # A Role that has worked is most likely being applied afresh, and every waiter would pay for it.
            self._retry_forbidden_until = time.monotonic() + timings.watch_timeout + timings.api_retry_timeout
            self._report_synced()
            # A broken connection is no news, unless the next one cannot be made.
            while chunk := await _next_unless_broken(chunks):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(parse(line))

    def _apply(self, event: Object) -> None:
        item = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(f"The watch of {self._kind}s ended: {item.get('message')}", item.get("code", 500))
        self._version = item["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._publish(self._compact(item), gone=event["type"] == "DELETED")

    def _compact(self, item: Object) -> Object:
        """The jobs of a sweep are much alike, and so are the pods of a job."""
        item["metadata"].pop("managedFields", None)
        compact: Object = reuse_equal_parts(item, self._items.get(item["metadata"]["uid"], self._latest))
        self._latest = compact
        return compact

    def _publish(self, item: Object, gone: bool) -> None:
        self._digests.clear()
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
                except Exception as error:  # It must end no wait but its own.
                    handler.on_error(error, fatal=True)

    def _report_synced(self) -> None:
        if not self._synced:
            self._synced = True
            for handler in self._all_handlers():
                handler.on_synced()

    def _report_error(self, error: Exception, fatal: bool) -> None:
        self._synced, self._error = False, error
        for handler in self._all_handlers():
            handler.on_error(error, fatal)

    def _all_handlers(self) -> list[EventHandler]:
        return [handler for handlers in self._handlers.values() for handler in handlers]


def reuse_equal_parts(new: Any, model: Any) -> Any:
    """`new`, made of `model`'s own parts wherever they are equal. Neither may be changed afterwards."""
    if new == model:
        return model
    if isinstance(new, dict) and isinstance(model, dict):
        keys = model if model.keys() == new.keys() else new
        return {key: reuse_equal_parts(new[key], model.get(key)) for key in keys}
    if isinstance(new, list) and isinstance(model, list):
        return list(map(reuse_equal_parts, new, chain(model, repeat(None))))
    return new


async def _next_unless_broken(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        return await anext(chunks, b"")
    except ApiError:
        return b""
