"""One list-and-watch of a kind in a namespace, shared by every waiter."""

import asyncio
import contextvars
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Protocol

from airflow_provider_konduktor.cluster.client import ApiError, Client, path_of, retrying
from airflow_provider_konduktor.manifests.conventions import Object

WATCH_SECONDS = 240


class Waiter(Protocol):
    """Called on the watch's own task, so each method only takes note."""

    def seen(self, kind: str, item: Object, gone: bool) -> None: ...

    def in_touch(self, kind: str) -> None:
        """What has been seen is now the whole present state."""

    def out_of_touch(self, kind: str, error: Exception, for_good: bool) -> None: ...


class SharedWatch:
    """Waiters subscribe by a key: an object's name, or its value of `label`."""

    def __init__(self, client: Client, kind: str, namespace: str, label: str = "") -> None:
        self._client = client
        self._kind = kind
        self._namespace = namespace
        self._label = label
        self._waiters: dict[str, list[Waiter]] = {}
        self._items: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        self._version: str | None = None
        self._in_touch = False
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe(self, key: str, waiter: Waiter) -> Iterator[None]:
        """A late waiter gets the present state first. The watch ends with its last waiter."""
        if self._task is None or self._task.done():
            self._items.clear()
            self._version, self._in_touch = None, False
            # An empty context, or whatever the watch logs would go to its first waiter's task.
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._waiters.setdefault(key, []).append(waiter)
        try:
            for item in self._items.get(key, {}).values():
                waiter.seen(self._kind, item, gone=False)
            if self._in_touch:
                waiter.in_touch(self._kind)
            yield
        finally:
            self._waiters[key].remove(waiter)
            if not self._waiters[key]:
                del self._waiters[key]
            if not self._waiters and self._task:
                self._task.cancel()
                self._task = None

    async def _run(self) -> None:
        try:
            while True:
                await retrying(float("inf"))(self._list_and_watch)
        except Exception as error:
            self._lose_touch(error, for_good=True)

    async def _list_and_watch(self) -> None:
        try:
            # Listing again also proves that the server is back, which a silent watch would not.
            if self._version is None or not self._in_touch:
                await self._list()
            await self._watch()
        except ApiError as error:
            if error.status == 410:
                self._version = None
                raise ApiError(str(error)) from None
            if error.passing:
                self._lose_touch(error, for_good=False)
            raise

    async def _list(self) -> None:
        items, self._version = await self._client.list(self._kind, self._namespace, self._label, patience=0)
        present = {item["metadata"]["uid"] for item in items}
        for old in [item for group in self._items.values() for item in group.values()]:
            if old["metadata"]["uid"] not in present:
                self._publish(old, gone=True)
        for item in items:
            self._publish(item, gone=False)
        self._in_touch = True
        for waiter in self._everyone():
            waiter.in_touch(self._kind)

    async def _watch(self) -> None:
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": self._label,
            "resourceVersion": self._version,
            "timeoutSeconds": WATCH_SECONDS,
        }
        path, rest = path_of(self._kind, self._namespace), b""
        async with aclosing(self._client.stream(path, params, silence=WATCH_SECONDS + 15)) as chunks:
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(json.loads(line))
        # A server that ends every watch at once must not make us spin.
        await asyncio.sleep(0.2)

    def _apply(self, event: Object) -> None:
        item = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(f"The watch of {self._kind}s ended: {item.get('message')}", item.get("code", 500))
        self._version = item["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._publish(item, gone=event["type"] == "DELETED")

    def _publish(self, item: Object, gone: bool) -> None:
        metadata = item["metadata"]
        metadata.pop("managedFields", None)
        key = metadata["labels"][self._label] if self._label else metadata["name"]
        self._items[key][metadata["uid"]] = item
        if gone:
            del self._items[key][metadata["uid"]]
            if not self._items[key]:
                del self._items[key]
        for waiter in self._waiters.get(key, ()):
            waiter.seen(self._kind, item, gone)

    def _lose_touch(self, error: Exception, for_good: bool) -> None:
        self._in_touch = False
        for waiter in self._everyone():
            waiter.out_of_touch(self._kind, error, for_good)

    def _everyone(self) -> list[Waiter]:
        return [waiter for waiters in self._waiters.values() for waiter in waiters]
