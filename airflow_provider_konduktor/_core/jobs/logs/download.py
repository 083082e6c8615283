"""Write a job's logs to files: from the pods that are left, and from the store for all that they lack."""

import asyncio
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from airflow_provider_konduktor._core.jobs.actions.lookup import pods_of
from airflow_provider_konduktor._core.jobs.logs.search import FoundJob
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import Rank, groups_of
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, NotFound, retrying
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.masks import Mask
from airflow_provider_konduktor._core.kube.pod_logs import Cursor, LogSource, as_shown, nanoseconds, read_log
from airflow_provider_konduktor._core.logstore.fingerprints import read_fingerprints
from airflow_provider_konduktor._core.logstore.store import Entry, LogStore
from airflow_provider_konduktor._core.manifests.conventions import (
    CONTAINER,
    REPLICATED_JOB,
    Object,
    pod_templates,
)
from airflow_provider_konduktor._core.pods.result import without_frames
from airflow_provider_konduktor._core.timings import timings

PODS_AT_ONCE = 8
Wanted = Callable[[str], bool]


def file_for(place: str, container: str) -> str:
    """`place` is a pod's in its JobSet, such as workers-0-3."""
    rank = re.fullmatch(rf"{REPLICATED_JOB}-0-(\d+)", place) if container == CONTAINER else None
    return f"rank-{rank[1]}.log" if rank else ".".join(filter(None, (place, container, "log")))


def file_of_rank(found: FoundJob, rank: int) -> str:
    """Only a JobSet that is there can say which pod of a manifest that is. Raises Missing."""
    if not found.jobset:
        return file_for(f"{REPLICATED_JOB}-0-{rank}", CONTAINER)
    last = -1
    for (name, group), template in zip(
        groups_of(found.jobset).items(), pod_templates(found.jobset), strict=True
    ):
        if group.first_rank <= rank <= (last := group.first_rank + group.replicas * group.pods_per_job - 1):
            job, pod = divmod(rank - group.first_rank, group.pods_per_job)
            return file_for(f"{name}-{job}-{pod}", Rank({"metadata": {}} | template).main_container)
    raise NotFound(f"{found.name} has no rank {rank}. Its last is {last}.")


@dataclass
class _Piece:
    """Lines of one container that follow one another. `began` is the time of the first."""

    file: str
    pod: str
    path: Path
    began: int | None = None

    def add(self, lines: Iterable[str]) -> None:
        with self.path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(f"{line}\n" for line in without_frames(list(lines)))


async def download(
    client: Client, store: LogStore | None, found: FoundJob, folder: Path, wanted: Wanted = lambda name: True
) -> tuple[list[str], list[str]]:
    """The names of the files that it wrote, and a sentence for each thing that they may lack."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        work = _Download(client, found, Path(scratch), wanted)
        if found.jobset:
            await work.read_pods()
        if store and found.scheme:
            await work.read_store(store)
        return work.assemble(folder), work.notes


class _Download:
    def __init__(self, client: Client, found: FoundJob, scratch: Path, wanted: Wanted) -> None:
        self.notes: list[str] = []
        self._client = client
        self._found = found
        self._scratch = scratch
        self._wanted = wanted
        self._live: dict[tuple[str, str], _Piece] = {}
        self._stored: dict[tuple[str, str], _Piece] = {}

    def _piece(self, pod: str, container: str) -> _Piece | None:
        """The names are checked, since a store's become paths."""
        if not (
            (place := re.fullmatch(self._found.pods, pod)) and re.fullmatch("[a-z0-9-]{0,63}", container)
        ):
            return None
        file = file_for(place[1], container)
        return _Piece(file, pod, self._scratch / uuid.uuid4().hex) if self._wanted(file) else None

    async def read_pods(self) -> None:
        assert self._found.jobset is not None
        room = asyncio.Semaphore(PODS_AT_ONCE)

        async def read(source: LogSource, piece: _Piece) -> None:
            async with room:
                try:
                    await retrying(timings.log_download_retry_timeout)(self._read_pod, source, piece)
                except ApiError as error:
                    if error.status not in (400, 404):
                        raise
                    self.notes.append(
                        f"The pod {source.pod} no longer has all of the log of {source.container}."
                    )
            if piece.began is not None:
                self._live[source.pod, source.container] = piece

        reads = [
            asyncio.ensure_future(read(rank.log_source(each["name"]), piece))
            for rank in (Rank(pod) for pod in await pods_of(self._client, JobRef.of(self._found.jobset)))
            for each in rank.containers
            if "waiting" not in each["state"] or each.get("lastState")
            if (piece := self._piece(rank.name, each["name"]))
        ]
        try:
            await asyncio.gather(*reads)
        finally:
            for each in reads:
                each.cancel()
        if not self._found.scheme and self._found.jobset.get("status", {}).get("restarts"):
            self.notes.append("The logs of its earlier attempts went with their pods.")

    async def _read_pod(self, source: LogSource, piece: _Piece) -> None:
        piece.path.write_text("")
        async for batch in read_log(self._client, source, Cursor()):
            if batch.unjoined_at:
                piece.began = nanoseconds(batch.unjoined_at)
            piece.add(batch.lines)

    async def read_store(self, store: LogStore) -> None:
        found, scheme = self._found, self._found.scheme
        assert scheme is not None

        def origin(entry: Entry) -> tuple[str, str]:
            return entry.fields.get(scheme.pod, ""), entry.fields.get(scheme.container, "")

        mask = await self._mask()
        async for page in store.pages(found.query(scheme), found.span):
            for key, entries in groupby(sorted(page, key=origin), origin):
                # A pod has only the lines since its log was last rotated.
                until = self._live[key].began if key in self._live else None
                lacking = [entry for entry in entries if until is None or entry.time < until]
                if lacking and (piece := self._stored.get(key) or self._piece(*key)):
                    self._stored[key], piece.began = piece, piece.began or lacking[0].time
                    piece.add(mask(as_shown(entry.text)) for entry in lacking)

    async def _mask(self) -> Callable[[str], str]:
        found, stored = self._found, Mask()
        stored.add_fingerprints(await read_fingerprints(self._client, found.namespace))
        if not found.jobset:
            return stored
        template: Object = {"metadata": {}} | pod_templates(found.jobset)[0]
        present = await mask_for(self._client, PodSecrets.of(found.namespace, found.name, template))
        return lambda text: stored(present(text))

    def assemble(self, folder: Path) -> list[str]:
        """A rank's pods follow one another in one file. No reader ever finds half of one."""
        pieces = sorted(
            (*self._stored.values(), *self._live.values()), key=lambda each: (each.file, each.began)
        )
        for name, parts in groupby(pieces, lambda each: each.file):
            with (self._scratch / name).open("wb") as whole:
                pod = None
                for piece in parts:
                    if pod not in (None, piece.pod):
                        whole.write(f"--- The log goes on in the pod {piece.pod}. ---\n".encode())
                    pod = piece.pod
                    with piece.path.open("rb") as part:
                        shutil.copyfileobj(part, whole)
                    piece.path.unlink()
            (self._scratch / name).replace(folder / name)
        return list(dict.fromkeys(each.file for each in pieces))
