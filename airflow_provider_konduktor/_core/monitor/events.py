"""What following a job yields, and the bookmark from which a later follower goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
from airflow_provider_konduktor._core.kube.pod_logs import Cursor


@dataclass(frozen=True)
class Note:
    """A sentence about the job, for a person. A reminder says only that nothing has changed."""

    text: str
    is_reminder: bool = False


@dataclass(frozen=True)
class Output:
    """Lines that a container printed. There are none when its log only begins or ends."""

    label: str
    lines: list[str]
    stream: str
    cursor: Cursor


@dataclass(frozen=True)
class Progress:
    """Which JobSet is followed, up to which attempt its story has been told, and which facts still hold."""

    uid: str | None
    attempt: int | None
    said: tuple[str, ...]


Event = Note | Output | Progress | Outcome


@dataclass
class LogPosition:
    """How far the events have been shown. Whoever shows them advances it, and may store it."""

    progress: Progress = field(default_factory=lambda: Progress(None, None, ()))
    cursors: dict[str, Cursor] = field(default_factory=dict)

    def advance(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Output):
            self.cursors[event.stream] = event.cursor

    def to_json(self) -> dict[str, Any]:
        told = self.progress
        cursors = {stream: list(cursor) for stream, cursor in self.cursors.items()}
        return {"uid": told.uid, "attempt": told.attempt, "said": list(told.said), "cursors": cursors}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogPosition":
        progress = Progress(data.get("uid"), data.get("attempt"), tuple(data.get("said", ())))
        return cls(progress, {stream: Cursor(*cursor) for stream, cursor in data.get("cursors", {}).items()})
