"""Collect the sentences for a task's log, and state each fact once for as long as it is true."""

from collections.abc import Callable

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.monitor.events import Note, Progress
from airflow_provider_konduktor._core.monitor.reminder import Reminder


class Reporter:
    """Queues notes, and the `Progress` from which a later monitor goes on without repeating them.

    Attributes:
        uid: What is being followed: a JobSet's UID, a rollout's id or a Deployment's UID.
        attempt: The attempt of a job up to which restarts have been reported.
        outages: How often the connection to the cluster was lost.
    """

    def __init__(self, progress: Progress, first_reminder: float) -> None:
        self.uid = progress.uid
        self.attempt = progress.attempt
        self.reminder = Reminder(first_reminder)
        self._reported = progress.reported
        self._progress = progress
        self.outages = 0
        self._in_outage = False
        self._events: list[Note | Progress] = []

    def take(self) -> list[Note | Progress]:
        """Return the queued events, and empty the queue."""
        events, self._events = self._events, []
        progress = Progress(self.uid, self.attempt, self._reported)
        if progress != self._progress:
            events.append(progress)
            self._progress = progress
        return events

    def note(self, text: str, is_reminder: bool = False) -> None:
        self._events.append(Note(text, is_reminder))

    def report_facts(self, facts: dict[str, str]) -> None:
        """Take all the sentences that are true now, by key, and queue those that were not true before."""
        self._events += [Note(text) for key, text in facts.items() if key not in self._reported]
        self._reported = tuple(facts)

    def report_outage(self, error: str | None) -> None:
        """Queue a note when the connection to the cluster is lost, and another when it is back."""
        if error and not self._in_outage:
            self.outages += 1
            self.note(f"Lost the connection to the cluster, and retrying. {error}")
        elif self._in_outage and not error:
            self.note("Reconnected to the cluster.")
        self._in_outage = bool(error)

    def remind(self, waiting_since: float | None, now: float, describe: Callable[[], str]) -> None:
        """Repeat the cause of a long wait, if a reminder is due."""
        if self.reminder.is_due(waiting_since, now) and waiting_since:
            text = f"Still waiting after {duration(now - waiting_since)}. {describe()}"
            self.note(text.strip(), is_reminder=True)
            self.reminder.postpone(now)
