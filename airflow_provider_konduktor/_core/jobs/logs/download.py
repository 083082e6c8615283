"""Write a job's logs to files, one for each rank or container.

The pods that still exist are read first. The log store then supplies what they lack: earlier attempts, and
lines that the kubelet has rotated away. Each source goes to a scratch file, and those are joined at the end.
"""

import asyncio
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from airflow_provider_konduktor._core.jobs.actions.lookup import list_pods
from airflow_provider_konduktor._core.jobs.logs.search import FoundJob
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import Rank, groups_of
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import parse_items
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, NotFound, retrying
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.masks import Mask
from airflow_provider_konduktor._core.kube.pod_logs import (
    Cursor,
    LogSource,
    clean_stored_line,
    nanoseconds,
    read_log,
)
from airflow_provider_konduktor._core.logstore.fingerprints import read_fingerprints
from airflow_provider_konduktor._core.logstore.store import Entry, LogStore, Scheme
from airflow_provider_konduktor._core.manifests.conventions import (
    CONTAINER,
    REPLICATED_JOB,
    Object,
    pod_templates,
)
from airflow_provider_konduktor._core.pods.result import without_frames
from airflow_provider_konduktor._core.timings import timings

CONCURRENT_READS = 8
FileFilter = Callable[[str], bool]


def _file_name(slot: str, container: str) -> str:
    """Return the name of a container's log file. `slot` is the middle of a pod's name, like workers-0-3."""
    rank = re.fullmatch(rf"{REPLICATED_JOB}-0-(\d+)", slot) if container == CONTAINER else None
    return f"rank-{rank[1]}.log" if rank else ".".join(filter(None, (slot, container, "log")))


def file_of_rank(found: FoundJob, rank: int) -> str:
    """Return the name of the rank's log file, or raise NotFound if the JobSet has no such rank.

    Only the JobSet shows how a user's own manifest numbers its pods. Without it, assume a task file's layout.
    """
    if not found.jobset:
        return _file_name(f"{REPLICATED_JOB}-0-{rank}", CONTAINER)
    if (earlier := Predecessors.of(found.jobset)) and earlier.queue:
        items = [item.number for item in parse_items(earlier.queue.items)]
        rerun = f"{next(iter(groups_of(found.jobset)))}-0-{items.index(rank)}" if rank in items else ""
        return _file_name(rerun or f"{REPLICATED_JOB}-0-{rank}", CONTAINER)
    last = -1
    templates = pod_templates(found.jobset)
    for (name, group), template in zip(groups_of(found.jobset).items(), templates, strict=True):
        last = group.first_rank + group.replicas * group.pods_per_job - 1
        if group.first_rank <= rank <= last:
            job, pod = divmod(rank - group.first_rank, group.pods_per_job)
            return _file_name(f"{name}-{job}-{pod}", Rank({"metadata": {}} | template).main_container)
    raise NotFound(f"{found.name} has no rank {rank}. Its last is {last}.")


@dataclass
class _Segment:
    """Consecutive lines of one container, which will become part of `file`.

    Attributes:
        path: The scratch file that holds the lines.
        began: The time of the first line, in nanoseconds.
    """

    file: str
    pod: str
    path: Path
    began: int | None = None

    def add(self, lines: Iterable[str]) -> None:
        with self.path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(f"{line}\n" for line in without_frames(list(lines)))


async def download(
    client: Client,
    store: LogStore | None,
    found: FoundJob,
    folder: Path,
    wanted: FileFilter = lambda name: True,
) -> tuple[list[str], list[str]]:
    """Write the files whose names are `wanted`, and return their names and warnings about missing lines."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        downloader = _Downloader(client, found, Path(scratch), wanted)
        if found.jobset:
            await downloader.read_pods(found.jobset)
        if store and found.scheme:
            await downloader.read_store(store, found.scheme)
        return downloader.assemble(folder), downloader.warnings


class _Downloader:
    """Collects the segments of one download, by pod and container."""

    def __init__(self, client: Client, found: FoundJob, scratch: Path, wanted: FileFilter) -> None:
        self.warnings: list[str] = []
        self._client = client
        self._found = found
        self._scratch = scratch
        self._wanted = wanted
        self._live: dict[tuple[str, str], _Segment] = {}
        self._stored: dict[tuple[str, str], _Segment] = {}
        self._read_limit = asyncio.Semaphore(CONCURRENT_READS)

    def _new_segment(self, pod: str, container: str) -> _Segment | None:
        """Return an empty segment, or None if this container's log is not wanted."""
        # Names from the log store become paths, so they must be validated.
        match = re.fullmatch(self._found.pod_pattern, pod)
        if not (match and re.fullmatch("[a-z0-9-]{0,63}", container)):
            return None
        file = _file_name(match[1], container)
        return _Segment(file, pod, self._scratch / uuid.uuid4().hex) if self._wanted(file) else None

    async def read_pods(self, jobset: Object) -> None:
        reads = []
        state = JobState(jobset, [(pod, False) for pod in await list_pods(self._client, JobRef.of(jobset))])
        for rank in state.all_ranks:
            for container in rank.containers_with_logs:
                if segment := self._new_segment(rank.name, container):
                    reads.append(asyncio.create_task(self._read(rank.log_source(container), segment)))
        try:
            await asyncio.gather(*reads)
        finally:
            for task in reads:
                task.cancel()
        if not self._found.scheme and (state.restarts or state.predecessors):
            self.warnings.append("The logs of the job's earlier attempts were deleted with their pods.")

    async def _read(self, source: LogSource, segment: _Segment) -> None:
        async def read_from_start() -> None:
            segment.path.write_text("")
            async for batch in read_log(self._client, source, Cursor()):
                if batch.log_starts_at:
                    segment.began = nanoseconds(batch.log_starts_at)
                segment.add(batch.lines)

        try:
            async with self._read_limit:
                await retrying(timings.log_download_retry_timeout)(read_from_start)
        except ApiError as error:
            if error.status not in (400, 404):
                raise
            self.warnings.append(f"The log of {source.container} in the pod {source.pod} is incomplete.")
        if segment.began is not None:
            self._live[source.pod, source.container] = segment

    async def read_store(self, store: LogStore, scheme: Scheme) -> None:
        def pod_and_container(entry: Entry) -> tuple[str, str]:
            return entry.fields.get(scheme.pod, ""), entry.fields.get(scheme.container, "")

        mask = await self._load_mask()
        async for page in store.pages(self._found.query(scheme), self._found.span):
            for key, entries in groupby(sorted(page, key=pod_and_container), pod_and_container):
                # A pod has only the lines since its log was last rotated. Take the earlier ones from here.
                until = self._live[key].began if key in self._live else None
                missing = [entry for entry in entries if until is None or entry.time < until]
                if missing and (segment := self._stored.get(key) or self._new_segment(*key)):
                    self._stored[key] = segment
                    segment.began = segment.began or missing[0].time
                    segment.add(mask(clean_stored_line(entry.text)) for entry in missing)

    async def _load_mask(self) -> Callable[[str], str]:
        """Return a function that masks the job's current secrets, and any that have a stored fingerprint."""
        found, mask_stored = self._found, Mask()
        mask_stored.add_fingerprints(await read_fingerprints(self._client, found.namespace))
        if not found.jobset:
            return mask_stored
        template: Object = {"metadata": {}} | pod_templates(found.jobset)[0]
        mask_current = await mask_for(self._client, PodSecrets.of(found.namespace, found.name, template))
        return lambda text: mask_stored(mask_current(text))

    def assemble(self, folder: Path) -> list[str]:
        """Join each file's segments in order of time, and return the names of the files.

        A file is moved into `folder` only when it is complete, so a reader never finds part of one.
        """
        segments = [*self._stored.values(), *self._live.values()]
        segments.sort(key=lambda segment: (segment.file, segment.began))
        for name, parts in groupby(segments, lambda segment: segment.file):
            with (self._scratch / name).open("wb") as output:
                previous_pod = None
                for segment in parts:
                    if previous_pod not in (None, segment.pod):
                        output.write(f"--- The log goes on in the pod {segment.pod}. ---\n".encode())
                    previous_pod = segment.pod
                    with segment.path.open("rb") as part:
                        shutil.copyfileobj(part, output)
                    segment.path.unlink()
            (self._scratch / name).replace(folder / name)
        return list(dict.fromkeys(segment.file for segment in segments))
