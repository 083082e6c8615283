"""What following a job yields, and the bookmark from which a later follower goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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
    """What is followed, up to which attempt it has been reported, and the keys of the facts that hold."""

    uid: str | None
    attempt: int | None
    reported: tuple[str, ...]


Event = Note | Output | Progress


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
        progress = self.progress
        cursors = {stream: list(cursor) for stream, cursor in self.cursors.items()}
        return {
            "uid": progress.uid,
            "attempt": progress.attempt,
            "said": list(progress.reported),
            "cursors": cursors,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LogPosition":
        progress = Progress(data.get("uid"), data.get("attempt"), tuple(data.get("said", ())))
        return cls(progress, {stream: Cursor(*cursor) for stream, cursor in data.get("cursors", {}).items()})
