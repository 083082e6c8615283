"""Stream the logs of chosen ranks into one bounded queue."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Note, Output
from airflow_provider_konduktor._core.monitor.log_reader import LogReader
from airflow_provider_konduktor._core.pods.pod import Pod

QUEUED_BATCHES = 16


class LogStreams:
    """Runs a reader for each started container of the pods with these `numbers`.

    It sets `wake` whenever there is something to take. `cursors` are positions saved by an earlier monitor.

    Attributes:
        has_news: Whether a log has announced a failure since the monitor last reconciled.
    """

    def __init__(
        self,
        client: Client,
        numbers: Container[int],
        cursors: Mapping[str, Cursor],
        wake: asyncio.Event,
        noun: str,
    ) -> None:
        self.closing = False
        self.has_news = False
        self._client = client
        self._numbers = numbers
        self._noun = noun
        self._cursors = dict(cursors)
        self._wake = wake
        self._queue: asyncio.Queue[Output | Note] = asyncio.Queue(QUEUED_BATCHES)
        self._losses: list[Output | Note] = []
        self._readers: dict[str, LogReader] = {}

    def update(self, pods: Iterable[Pod]) -> None:
        """Start a reader for each container that has started, and end the reader of each that has ended."""
        for pod in pods:
            if pod.number not in self._numbers:
                continue
            for container in pod.containers:
                # Each pod of a rank, and each restart of a container, has a log of its own.
                prefix = f"{pod.number}/{pod.uid}/{container['name']}"
                restarts = container.get("restartCount", 0)
                key = f"{prefix}/{restarts}"
                status = container["state"]
                started = status.get("running", status.get("terminated", {})).get("startedAt")
                if key not in self._readers and started:
                    self._start(key, pod, container["name"], parse_time(started))
                if reader := self._readers.get(f"{prefix}/{restarts - 1}"):
                    reader.end(restarted=True)
                if (pod.gone or "running" not in status) and (reader := self._readers.get(key)):
                    reader.end()
        self._report_lost_logs()

    def _start(self, key: str, pod: Pod, container: str, started_at: float) -> None:
        earlier = [reader for reader in self._readers.values() if reader.pod.number == pod.number]
        reader = LogReader(self._client, pod, container, key, self._cursors.pop(key, Cursor()), self._put)
        reader.start(started_at, earlier)
        reader.task.add_done_callback(lambda _: self._wake.set())
        self._readers[key] = reader

    def abandon(self, is_lost: Callable[[Pod], bool]) -> None:
        """Stop reading the logs of the pods on lost nodes. Their requests would never end."""
        for key, reader in self._readers.items():
            if is_lost(reader.pod) and not (reader.task.done() or reader.task.cancelling()):
                reader.task.cancel()
                text = f"The last lines of {reader.label} may be missing, since its node is lost."
                self._losses += [Note(text), Output(reader.label, [], key, reader.cursor._replace(done=True))]

    def _report_lost_logs(self) -> None:
        """Report each log that an earlier monitor left unfinished, and whose pod no longer exists."""
        for key, cursor in self._cursors.items():
            if not cursor.done:
                label = f"{self._noun} {key.partition('/')[0]}"
                text = f"A pod of {label} was deleted while unwatched, so its last lines may be missing."
                self._losses += [Note(text), Output(label, [], key, cursor._replace(done=True))]
                self._wake.set()
        self._cursors.clear()

    @property
    def last_output_at(self) -> float:
        """Return when the latest streamed line was printed, or 0 if there has been none."""
        stamps = (reader.cursor.stamp for reader in self._readers.values())
        return max((parse_time(stamp) for stamp in stamps if stamp), default=0)

    @property
    def failure_notices(self) -> list[tuple[Pod, int]]:
        """Return each pod whose log has announced a failure, with the rank that failed."""
        return [(reader.pod, number) for reader in self._readers.values() for number in reader.failed_ranks]

    def last_lines(self, pod: Pod, container: str | None = None) -> list[str]:
        """Return the last lines that were streamed from a container, by default the main one."""
        source = pod.log_source(container)
        readers = [reader for reader in self._readers.values() if reader.source == source]
        return list(readers[-1].recent) if readers else []

    def frames(self, pod: Pod) -> list[str]:
        """Return the lines of a result that were streamed from a rank's pod."""
        readers = [reader for reader in self._readers.values() if reader.pod.uid == pod.uid]
        return [line for reader in readers for line in reader.frames]

    def close(self) -> None:
        """Make every reader finish with the lines that exist now, without waiting for more."""
        self.closing = True
        for reader in self._readers.values():
            reader.close()

    def take(self) -> list[Output | Note]:
        """Return the queued events, and empty the queue."""
        losses, self._losses = self._losses, []
        return losses + [self._queue.get_nowait() for _ in range(self._queue.qsize())]

    @property
    def is_finished(self) -> bool:
        """Return whether the streams were closed and all their lines were taken. Raise a reader's error."""
        if not self.closing:
            return False
        done = [reader.task for reader in self._readers.values() if reader.task.done()]
        for task in done:
            if not task.cancelled():
                task.result()
        return self._queue.empty() and not self._losses and len(done) == len(self._readers)

    async def _put(self, event: Output | Note) -> None:
        await self._queue.put(event)
        self.has_news |= isinstance(event, Output) and event.announces_failure
        self._wake.set()

    async def cancel(self) -> None:
        tasks = [reader.task for reader in self._readers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
