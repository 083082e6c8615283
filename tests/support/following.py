"""Runs job monitors as a triggerer does, and records their events."""

from contextlib import aclosing, contextmanager

from anyio.from_thread import start_blocking_portal

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.monitor.events import LogPosition, Note, Output
from sandbox.waiting import wait_until
from tests.support.jobs import driver_and_workers

NOBODY = "example.com/nobody"


class Follower:
    def __init__(self, keep):
        self.events = []
        self.position = LogPosition()
        self.future = None
        self._keep = keep

    async def run(self, config, ref, options):
        async with (
            connect(CredentialSource(kube_config=config)) as cluster,
            aclosing(JobMonitor(cluster, ref, options).events()) as events,
        ):
            async for event in events:
                self.events.append(self._keep(event))
                self.position.advance(event)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def notes(self, part=""):
        return [note.text for note in self.of(Note) if part in note.text]

    def lines(self, label="rank 0"):
        return [line for output in self.of(Output) if output.label == label for line in output.lines]

    def wait_for(self, condition, what):
        def found():
            ended = self.future.done()
            result = condition()
            assert result or not ended, (self.future.result(), self.notes(), self.events[-1])
            return result

        try:
            return wait_until(found, what, 180)
        except Exception as error:
            error.add_note(f"Its notes: {self.notes()}")
            raise

    def wait_for_note(self, part, count=1):
        return self.wait_for(lambda: self.notes(part)[count - 1 :], f"a note with {part!r}")[0]

    def wait_for_line(self, line, label="rank 0"):
        self.wait_for(lambda: line in self.lines(label), f"{label} to print {line}")

    def outcome(self):
        self.wait_for(self.future.done, "the job's outcome")
        self.future.result()
        return self.events[-1]

    def stop(self):
        """Stop the monitor, and return the log position as a later monitor would load it."""
        self.future.cancel()
        return LogPosition.from_json(self.portal.call(self.position.to_json))


@contextmanager
def followers(default_config):
    started = []

    def start(ref, config=default_config, keep=lambda event: event, **options):
        started.append(follower := Follower(keep))
        follower.portal = portal
        follower.future = portal.start_task_soon(follower.run, config, ref, JobMonitorOptions(**options))
        return follower

    with start_blocking_portal() as portal:
        try:
            yield start
        finally:
            for follower in started:
                follower.future.cancel()


def unmanaged(kube, name):
    """Create a JobSet that the controller ignores, so that it has no pods and the test can finish it."""
    jobset = driver_and_workers(name, "true", "true", managedBy=NOBODY)
    return JobRef.of(kube.request("POST", "jobsets", body=jobset).json())


def complete(kube, name):
    done = {"type": "Completed", "status": "True", "reason": "Done", "message": ""}
    done["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    kube.patch_status("jobsets", name, {"conditions": [done]})
