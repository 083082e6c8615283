"""Turn each look at a job into sentences, each said once for as long as it holds."""

import math
from collections.abc import Mapping

from airflow_provider_konduktor._core.jobs.status.failure import diagnose, duration, failed_ranks
from airflow_provider_konduktor._core.jobs.status.outcome import FAILED
from airflow_provider_konduktor._core.jobs.status.state import RUNNING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.wait_reasons import describe_wait, next_change, obstacles
from airflow_provider_konduktor._core.jobs.watch.cache import JobCache
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.monitor.events import Event, Note, Progress
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.reminder import Reminder
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import JobFailed

EXPLAINS = {
    "Workload": "why it waits in a queue, or that Kueue has given up on it",
    "Event": "every cause of a wait",
}


class JobReporter:
    def __init__(self, view: JobCache, told: Progress) -> None:
        self.attempt = told.attempt
        self.wake_at = math.inf
        self._view = view
        self._told = told
        self._said = told.said
        self._troubled = False
        self._reminder = Reminder(timings.first_wait_reminder)
        self._first_seen = FirstSeen()
        self._news: list[Event] = []

    def take(self) -> list[Event]:
        news, self._news = self._news, []
        if (progress := Progress(self._view.ref.uid, self.attempt, self._said)) != self._told:
            news.append(progress)
            self._told = progress
        return news

    def say(self, text: str, is_reminder: bool = False) -> None:
        self._news.append(Note(text, is_reminder))

    def tell_of_contact(self) -> None:
        if self._troubled != bool(trouble := self._view.trouble):
            self._troubled = bool(trouble)
            lost = f"Out of touch with the cluster, and trying again. {trouble}"
            self.say(lost if trouble else "In touch with the cluster again.")

    def tell_of_absence(self) -> None:
        ref = self._view.ref
        self._state_facts({"missing": f"There is no JobSet {ref.namespace}/{ref.name} yet. Waiting for it."})

    def lacks_a_cause(self, state: JobState) -> bool:
        """An attempt has failed that is yet to be told of, and no pod shows why."""
        # A pod of a later attempt shows that the watch has caught up, but at the end it may be from a list.
        heard = 0 if state.is_over else max((rank.attempt for rank in state.all_ranks), default=0)
        failed = [each for each in self._untold(state) if each >= heard]
        failed += [state.restarts] if state.phase == FAILED else []
        return not all(failed_ranks(state, each) or state.ended_by_suspension(each) for each in failed)

    def _untold(self, state: JobState) -> range:
        return range(state.restarts if self.attempt is None else self.attempt, state.restarts)

    def tell_of_restarts(self, state: JobState, last_lines: Mapping[str, list[str]]) -> None:
        if self.attempt is None and state.restarts:
            self.say(f"This is attempt {state.restarts + 1}. The logs of earlier ones went with their pods.")
        for attempt in self._untold(state):
            if state.ended_by_suspension(attempt):
                self.say("Kubernetes counts this suspension as a restart. It does not use up max_restarts.")
                continue
            failure = diagnose(state, attempt, last_lines)
            self.say(str(JobFailed(failure.summary, last_lines=failure.last_lines)))
            self.say(f"All ranks start again, as attempt {attempt + 2}.")
        self.attempt = max(self.attempt or 0, state.restarts)

    def tell_of_state(self, state: JobState, now: float) -> None:
        facts = self._blind_spots(state)
        if state.workload and state.workload.is_admitted:
            facts["admitted"] = f"Kueue has admitted it from the queue {state.workload.queue}."
        if state.phase == RUNNING:
            facts |= _running(state)
        self._state_facts(facts | obstacles(state, now))
        seen_since = self._first_seen.since("waiting", state.phase != RUNNING, now)
        since = seen_since and (state.waiting_since or seen_since)
        if self._reminder.is_due(since, now) and since:
            told = f"Still waiting after {duration(now - since)}. {self._standing(state, now)}"
            self.say(told.strip(), is_reminder=True)
            self._reminder.postpone(now)
        self.wake_at = min(self._reminder.at, next_change(state, now) or math.inf)

    def _state_facts(self, facts: dict[str, str]) -> None:
        self._news += [Note(text) for key, text in facts.items() if key not in self._said]
        self._said = tuple(facts)

    def _standing(self, state: JobState, now: float) -> str:
        workload = state.workload
        if state.phase == SUSPENDED and workload and workload.active and not workload.holds("QuotaReserved"):
            count = state.lines.ahead_of(workload)
            ahead = {0: "No job is", 1: "1 job is"}.get(count, f"{count} jobs are")
            return f"{ahead} ahead of it in the queue {workload.queue}."
        return describe_wait(state, now)

    def _blind_spots(self, state: JobState) -> dict[str, str]:
        facts = {}
        for kind, error in self._view.unreadable.items():
            status = error.status if isinstance(error, ApiError) else None
            if status == 403:
                facts[kind] = f"{kind}s cannot be read, so this log cannot tell {EXPLAINS[kind]}. {error}"
            elif status == 404 and kind == "Workload" and state.queue:
                facts[kind] = f"The cluster has no Kueue, so the queue {state.queue} has no effect."
        return facts


def _running(state: JobState) -> dict[str, str]:
    key, size, due = f"running {state.restarts}", state.size, state.expected_size
    if due < size:
        return {f"{key} {due}": f"{due} of its {size} ranks have started. The others depend on those."}
    if state.has_stages:
        return {key: f"All {size} ranks have started."}
    return {key: "Its one rank is running." if size == 1 else f"All {size} ranks are running."}
