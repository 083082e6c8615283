"""Subscribe to several informers, track whether each is synced, and wake a loop when anything changes.

The caches of a job, a Deployment, node probes and a whole namespace are all built on `WatchSet`.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from airflow_provider_konduktor._core.kube.informer import WatchSpec
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object

OnObject = Callable[[Object, bool], None]


def _name_prefixes(event: Object) -> list[str]:
    """Return each prefix of the name of the Event's object, since an Event has no labels to select it by.

    The names of a JobSet's Jobs and pods, or of a Deployment's pods, begin with their owner's name.
    """
    parts = event["involvedObject"].get("name", "").split("-")
    return ["-".join(parts[: count + 1]) for count in range(len(parts))]


WARNING_EVENTS = WatchSpec("Event", _name_prefixes, fields="type=Warning")


def store(by_uid: dict[str, Object], item: Object, gone: bool) -> None:
    """Keep a watched object under its UID, or drop it if it is gone."""
    if gone:
        by_uid.pop(item["metadata"]["uid"], None)
    else:
        by_uid[item["metadata"]["uid"]] = item


class Watch:
    """One subscription to an informer.

    Attributes:
        optional: Whether it only adds detail, so that its errors do not end the wait.
        has_listed: Whether the informer has ever synced.
        error: Why the informer is not synced now. It has stopped retrying if `is_fatal`.
    """

    def __init__(self, on_object: OnObject, notify: Callable[[], None], optional: bool) -> None:
        self.on_object = on_object
        self.optional = optional
        self.has_listed = False
        self.error: Exception | None = None
        self.is_fatal = False
        self.subscription = ExitStack()
        self._notify = notify

    @property
    def is_synced(self) -> bool:
        return self.has_listed and not self.error

    @property
    def has_answered(self) -> bool:
        return self.has_listed or bool(self.error)

    def on_synced(self) -> None:
        if self.optional or not self.is_fatal:
            self.has_listed, self.error, self.is_fatal = True, None, False
        self._notify()

    def on_error(self, error: Exception, fatal: bool) -> None:
        if not self.is_fatal:
            self.error, self.is_fatal = error, fatal
        self._notify()


class WatchSet:
    """The watches of one wait, in one namespace. Leaving it as a context manager ends them all.

    Attributes:
        wake: Is set at every change. Log streams share it, so that one loop can wait for both.
        changed: Whether a watch has reported anything since the loop last reset this.
    """

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self.cluster = cluster
        self.namespace = namespace
        self.wake = asyncio.Event()
        self.changed = True
        self.watches: dict[tuple[WatchSpec, str], Watch] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for watch in self.watches.values():
            watch.subscription.close()

    def add(
        self, spec: WatchSpec, key: str, on_object: OnObject | None = None, optional: bool = False
    ) -> Watch:
        """Watch the objects that have this key, unless they are watched already.

        `on_object` gets each object, and calls `notify` if the change matters. By default every change does.
        """
        if (spec, key) not in self.watches:
            watch = Watch(on_object or (lambda item, gone: self.notify()), self.notify, optional)
            self.watches[spec, key] = watch
            watch.subscription.enter_context(self.cluster.subscribe(spec, self.namespace, key, watch))
        return self.watches[spec, key]

    def notify(self) -> None:
        self.changed = True
        self.wake.set()

    @property
    def is_synced(self) -> bool:
        """Return whether each required watch is synced, and each optional one has answered.

        Raises the error of a required watch that has stopped retrying.
        """
        watches = self.watches.values()
        for watch in watches:
            if watch.error and watch.is_fatal and not watch.optional:
                raise watch.error
        return all(watch.has_answered if watch.optional else watch.is_synced for watch in watches)

    @property
    def outage(self) -> str | None:
        """Return the error of a required watch that is failing now."""
        errors = (watch.error for watch in self.watches.values() if watch.error and not watch.optional)
        return next(map(str, errors), None)

    async def wait_for_answers(self) -> None:
        """Wait until each watch has listed or failed. Raise if a required one is unusable."""
        await self.wait_until(lambda: all(watch.has_answered for watch in self.watches.values()))
        for watch in self.watches.values():
            if watch.error and not watch.optional and (watch.is_fatal or not watch.has_listed):
                raise watch.error

    async def wait_until(self, done: Callable[[], object]) -> None:
        while not done():
            self.wake.clear()
            await self.wake.wait()

    async def sleep(self, until: float = math.inf) -> None:
        """Wait until `wake` is set, or until that Unix time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(until - time.time() if math.isfinite(until) else None):
                await self.wake.wait()
