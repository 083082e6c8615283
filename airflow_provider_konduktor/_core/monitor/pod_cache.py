"""The base of the caches that keep pods, and the wait for those pods to stop after a delete or a suspend."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from airflow_provider_konduktor._core.kube.objects import is_terminating
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.monitor.watch_set import WatchSet
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.pods.wait_reasons import describe_stuck
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


class PodCache(WatchSet):
    """A set of watches that keeps the pods of the object that `kind` and `name` identify."""

    kind: str
    name: str

    @property
    def pods(self) -> list[Object]:
        """Return the pods that still exist."""
        raise NotImplementedError


Cache = TypeVar("Cache", bound=PodCache)


async def wait_for_pods(
    cache: Cache, specs: Iterable[Object], verb: str, remaining: Callable[[Cache], list[Object] | None]
) -> list[Object]:
    """Wait until all `remaining` pods are on lost nodes, and return those.

    None means that it is too early to tell.

    The wait lasts no longer than the grace period of these pod specs and a margin.
    """
    grace = max((spec.get("terminationGracePeriodSeconds", 30) for spec in specs), default=0)
    timeout = grace + timings.pod_deletion_margin
    detector = LostNodeDetector(cache.cluster)
    try:
        async with asyncio.timeout(timeout):
            with cache:
                while True:
                    cache.wake.clear()
                    pods = remaining(cache) if cache.is_synced else None
                    lost = await detector.check(map(Pod, pods or ()))
                    if pods is not None and all(Pod(pod).node in lost for pod in pods):
                        return pods
                    await cache.sleep(detector.wake_at)
    except TimeoutError:
        stuck = [describe_stuck(pod) for pod in cache.pods if is_terminating(pod)]
        hint = f"`kubectl describe {cache.kind.lower()} {cache.name}` may say why."
        cause = cache.outage or " ".join(stuck[:5]) or hint
        raise ClusterError(f"{cache.name} was {verb} {timeout} s ago and has not stopped. {cause}") from None
