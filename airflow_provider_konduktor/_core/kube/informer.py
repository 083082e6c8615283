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
class Subject:
    """What to watch. A waiter subscribes by one of an object's `keys`.

    `only` gives the selectors for one key, where the server can tell its objects apart.
    """

    kind: str
    keys: Callable[[Object], Iterable[str]]
    labels: str = ""
    fields: str = ""
    only: Callable[[str], dict[str, Any]] | None = None

    @classmethod
    def by_name(cls, kind: str) -> "Subject":
        return cls(
            kind,
            lambda item: [item["metadata"]["name"]],
            only=lambda name: {"fields": f"metadata.name={name}"},
        )

    def narrowed(self, key: str) -> "Subject":
        return replace(self, **self.only(key)) if self.only else self


class Waiter(Protocol):
    """Called on the watch's own task, so each method only takes note."""

    def seen(self, kind: str, item: Object, gone: bool) -> None: ...

    def in_touch(self, kind: str) -> None:
        """The present state has been seen, or is on its way."""

    def out_of_touch(self, kind: str, error: Exception, for_good: bool) -> None: ...


class SharedWatch:
    def __init__(self, client: Client, subject: Subject, namespace: str) -> None:
        self._items: dict[str, Object] = {}
        self._client = client
        self._subject = subject
        self._kind = subject.kind
        self._namespace = namespace
        self._waiters: dict[str, list[Waiter]] = {}
        self._uids: defaultdict[str, set[str]] = defaultdict(set)
        self._digests: dict[object, Any] = {}
        self._latest: Object = {}
        self._version: str | None = None
        self._in_touch = False
        self._forgiven_until = -math.inf
        self._trouble: Exception | None = None
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe(self, key: str, waiter: Waiter) -> Iterator[None]:
        """A late waiter gets the present state first. The watch ends with its last waiter."""
        if self._task is None or self._task.done():
            self._forget()
            # An empty context, or whatever the watch logs would go to its first waiter's task.
            self._task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._waiters.setdefault(key, []).append(waiter)
        try:
            for uid in self._uids.get(key, ()):
                waiter.seen(self._kind, self._items[uid], gone=False)
            if self._in_touch:
                waiter.in_touch(self._kind)
            elif self._trouble:
                waiter.out_of_touch(self._kind, self._trouble, for_good=False)
            yield
        finally:
            self._waiters[key].remove(waiter)
            if not self._waiters[key]:
                del self._waiters[key]
            if not self._waiters and self._task:
                self._task.cancel()
                self._task = None
                self._forget()

    def digest(self, make: Callable[[Collection[Object]], T]) -> T:
        """What `make` gives for all the objects, kept until one of them changes."""
        if make not in self._digests:
            self._digests[make] = make(self._items.values())
        made: T = self._digests[make]
        return made

    def _forget(self) -> None:
        self._digests.clear()
        self._items.clear()
        self._uids.clear()
        self._version, self._in_touch, self._trouble = None, False, None
        self._forgiven_until = -math.inf

    async def _run(self) -> None:
        try:
            while True:
                await retrying(math.inf)(self._list_and_watch)
                # A server that ends every watch at once must not make us spin.
                await asyncio.sleep(0.2)
        except Exception as error:
            self._lose_touch(error, for_good=True)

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
            if error.status == 403 and time.monotonic() < self._forgiven_until:
                self._lose_touch(error, for_good=False)
                raise ApiError(str(error)) from None
            if error.passing:
                self._lose_touch(error, for_good=False)
            raise

    async def _list(self) -> None:
        subject = self._subject
        items, self._version = await self._client.list(
            self._kind,
            self._namespace,
            subject.labels,
            patience=0,
            fields=subject.fields,
            page_size=PAGE_SIZE,
            keep=self._compact,
        )
        for uid in self._items.keys() - {item["metadata"]["uid"] for item in items}:
            self._publish(self._items[uid], gone=True)
        for item in items:
            self._publish(item, gone=False)
        self._gain_touch()

    async def _watch(self) -> None:
        """It goes on from the last version, so the last state of a pod that went meanwhile still arrives."""
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": self._subject.labels,
            "fieldSelector": self._subject.fields,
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
            self._forgiven_until = time.monotonic() + timings.watch_timeout + timings.api_retry_timeout
            self._gain_touch()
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
        compact: Object = sharing(item, self._items.get(item["metadata"]["uid"], self._latest))
        self._latest = compact
        return compact

    def _publish(self, item: Object, gone: bool) -> None:
        self._digests.clear()
        uid = item["metadata"]["uid"]
        if old := self._items.pop(uid, None):
            for key in self._subject.keys(old):
                self._uids[key].discard(uid)
                if not self._uids[key]:
                    del self._uids[key]
        if not gone:
            self._items[uid] = item
        for key in self._subject.keys(item):
            if not gone:
                self._uids[key].add(uid)
            for waiter in self._waiters.get(key, ()):
                try:
                    waiter.seen(self._kind, item, gone)
                except Exception as error:  # It must end no wait but its own.
                    waiter.out_of_touch(self._kind, error, for_good=True)

    def _gain_touch(self) -> None:
        if not self._in_touch:
            self._in_touch = True
            for waiter in self._everyone():
                waiter.in_touch(self._kind)

    def _lose_touch(self, error: Exception, for_good: bool) -> None:
        self._in_touch, self._trouble = False, error
        for waiter in self._everyone():
            waiter.out_of_touch(self._kind, error, for_good)

    def _everyone(self) -> list[Waiter]:
        return [waiter for waiters in self._waiters.values() for waiter in waiters]


def sharing(new: Any, model: Any) -> Any:
    """`new`, made of `model`'s own parts wherever they are equal. Neither may be changed afterwards."""
    if new == model:
        return model
    if isinstance(new, dict) and isinstance(model, dict):
        keys = model if model.keys() == new.keys() else new
        return {key: sharing(new[key], model.get(key)) for key in keys}
    if isinstance(new, list) and isinstance(model, list):
        return list(map(sharing, new, chain(model, repeat(None))))
    return new


async def _next_unless_broken(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        return await anext(chunks, b"")
    except ApiError:
        return b""
