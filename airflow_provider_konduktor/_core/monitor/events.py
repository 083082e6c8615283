"""Define the events that a monitor yields, and the position from which a later monitor resumes."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from airflow_provider_konduktor._core.kube.pod_logs import Cursor


@dataclass(frozen=True)
class Note:
    """A sentence for the task's log. A reminder only repeats that nothing has changed."""

    text: str
    is_reminder: bool = False


@dataclass(frozen=True)
class Output:
    """Lines that a container printed. `lines` is empty when the event only marks a log's start or end.

    Attributes:
        label: The name to show for the log, such as "rank 0".
        stream: The key under which `cursor` is saved.
        announces_failure: Whether one of the lines says that a rank has failed.
    """

    label: str
    lines: list[str]
    stream: str
    cursor: Cursor
    announces_failure: bool = False


@dataclass(frozen=True)
class Progress:
    """Says what has been reported so far, so that a later monitor does not repeat it.

    Attributes:
        uid: The object or the rollout that is monitored.
        attempt: The attempt of a job up to which restarts have been reported.
        reported: The keys of the reported facts that are still true.
    """

    uid: str | None
    attempt: int | None
    reported: tuple[str, ...]


Event = Note | Output | Progress


@dataclass
class LogPosition:
    """Records how far the events have been logged. The code that logs them advances it, and may store it."""

    progress: Progress = field(default_factory=lambda: Progress(None, None, ()))
    cursors: dict[str, Cursor] = field(default_factory=dict)

    def advance(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Output):
            self.cursors[event.stream] = event.cursor

    def tracking(self, on_event: Callable[[Event], None]) -> Callable[[Event], None]:
        """Return a callback that passes each event on, and then advances this position past it."""

        def track(event: Event) -> None:
            on_event(event)
            self.advance(event)

        return track

    def to_json(self) -> dict[str, Any]:
        uid, attempt, reported = astuple(self.progress)
        cursors = {stream: list(cursor) for stream, cursor in self.cursors.items()}
        return {"uid": uid, "attempt": attempt, "said": list(reported), "cursors": cursors}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogPosition":
        progress = Progress(data.get("uid"), data.get("attempt"), tuple(data.get("said", ())))
        return cls(progress, {stream: Cursor(*cursor) for stream, cursor in data.get("cursors", {}).items()})
