"""Turn a job's state into sentences for the task's log."""

from collections.abc import Mapping

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.status.failure import (
    describe_first_failure,
    diagnose,
    failed_ranks,
)
from airflow_provider_konduktor._core.jobs.status.outcome import FAILED
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.replacements import MAX_NAMED_NODES
from airflow_provider_konduktor._core.jobs.status.state import PENDING, RUNNING, SUSPENDED, JobState
from airflow_provider_konduktor._core.jobs.status.usage import waiting_since
from airflow_provider_konduktor._core.jobs.status.wait_reasons import (
    describe_wait,
    replacement_reason,
    wait_reasons,
)
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.manifests.conventions import HOLD_SECONDS, variables
from airflow_provider_konduktor._core.monitor.events import Progress
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.monitor.reporter import Reporter
from airflow_provider_konduktor._core.pods.tracebacks import find_cause
from airflow_provider_konduktor._core.pods.wait_reasons import messages_by_key
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import JobFailed

MAX_ITEM_FACTS = 20
# What the log cannot say if the watch of this kind is forbidden.
NEEDED_TO_EXPLAIN = {
    "Workload": "why it waits in a queue, or that Kueue has given up on it",
    "Event": "every cause of a wait",
}


class JobReporter(Reporter):
    """Reports a job's wait reasons, its start and its restarts."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress, timings.first_wait_reminder)
        self._first_seen = FirstSeen()

    def has_unexplained_failure(self, state: JobState) -> bool:
        """Return whether an attempt has failed that is not reported yet, and no pod shows why."""
        # A pod of a later attempt proves that the pod watch has caught up, unless the pod came from a list.
        caught_up_to = 0 if state.is_over else max((rank.attempt for rank in state.all_ranks), default=0)
        failed = [attempt for attempt in self._unreported_attempts(state) if attempt >= caught_up_to]
        if state.phase == FAILED:
            failed.append(state.restarts)
        return not all(failed_ranks(state, number) or state.ended_by_suspension(number) for number in failed)

    def report_restarts(self, state: JobState, last_lines: Mapping[str, list[str]]) -> None:
        """Report why each attempt failed that has ended since the last call."""
        if self.attempt is None and state.restarts:
            self.note(f"This is attempt {state.restarts + 1}. Earlier logs were deleted with their pods.")
        for attempt in self._unreported_attempts(state):
            if state.ended_by_suspension(attempt):
                self.note("Kubernetes counts this suspension as a restart. It does not use up max_restarts.")
                continue
            failure = diagnose(state, attempt, last_lines)
            self.note(str(JobFailed(failure.summary, last_lines=failure.last_lines)))
            self.note(f"All ranks start again, as attempt {attempt + 2}.")
        self.attempt = max(self.attempt or 0, state.restarts)

    def report_state(
        self, state: JobState, now: float, unreadable: Mapping[str, Exception], recovery: dict[str, str]
    ) -> float:
        """Report what is new, and return when the next reminder or timed wait reason is due."""
        facts = (
            _unreadable_facts(state, unreadable) | _replacement_facts(state) | recovery | _item_facts(state)
        )
        if state.entries and not state.replacement:
            facts[f"entry {state.entries.current}"] = f"Its resources are {state.entries.entry}."
        if not state.replacement and state.workload and state.workload.is_admitted:
            facts["admitted"] = f"Kueue has admitted it from the queue {state.workload.queue}."
        if state.phase == RUNNING:
            facts |= _running_facts(state)
        reasons = wait_reasons(state)
        self.report_facts(facts | messages_by_key(reason for reason in reasons if reason.starts_at <= now))
        seen_waiting = self._first_seen.since("waiting", state.phase != RUNNING, now)
        since = seen_waiting and (waiting_since(state) or seen_waiting)
        self.remind(since, now, lambda: _reminder(state, now))
        return min([self.reminder.at, *(reason.starts_at for reason in reasons if reason.starts_at > now)])

    def _unreported_attempts(self, state: JobState) -> range:
        # A replacement's cause says why the last attempt of an earlier JobSet ended.
        first = state.restarts if self.attempt is None else max(self.attempt, state.first_attempt)
        return range(first, state.restarts)


def failure_facts(
    state: JobState, announced: list[Rank], last_lines: Mapping[str, list[str]]
) -> dict[str, str]:
    """Return why a rank has failed, for the time until the rest of its attempt has stopped."""
    ended = [each.pod for each in failed_ranks(state, state.restarts)[:1] if not each.was_stopped]
    if state.items or not state.live_pods or not (ranks := announced or ended):
        return {}
    causes = [(rank, find_cause(last_lines.get(rank.uid, []))) for rank in ranks]
    rank, cause = next((each for each in causes if not (each[1] and each[1].blames_peer)), causes[0])
    text = f"Rank {rank.number} on node {rank.node} has failed" + (f": {cause.exception}" if cause else ".")
    facts = {f"failed {rank.uid}": text}
    if announced and (hold := dict(variables(state.jobset)).get(HOLD_SECONDS)):
        held, ref = announced[0], state.ref
        command = f"airflow konduktor exec {ref.name} --rank {held.number} --namespace {ref.namespace}"
        facts[f"held {held.uid}"] = (
            f"Rank {held.number} is held for up to {hold} s. For a shell in it: {command}"
        )
    return facts


def _reminder(state: JobState, now: float) -> str:
    workload = state.workload if state.phase == SUSPENDED and not state.replacement else None
    if workload and workload.active and not workload.true_condition("QuotaReserved"):
        count = state.queue_positions.ahead_of(workload)
        ahead = {0: "No job is", 1: "1 job is"}.get(count, f"{count} jobs are")
        return f"{ahead} ahead of it in the queue {workload.queue}."
    return describe_wait(state, now)


def _unreadable_facts(state: JobState, unreadable: Mapping[str, Exception]) -> dict[str, str]:
    facts = {}
    for kind, error in unreadable.items():
        status = error.status if isinstance(error, ApiError) else None
        if status == 403:
            facts[kind] = (
                f"{kind}s cannot be read, so this log cannot tell {NEEDED_TO_EXPLAIN[kind]}. {error}"
            )
        elif status == 404 and kind == "Workload" and state.queue:
            facts[kind] = f"The cluster has no Kueue, so the queue {state.queue} has no effect."
    return facts


def _replacement_facts(state: JobState) -> dict[str, str]:
    """Return why this JobSet has replaced another, in case the log has not said so, or why it is about to."""
    if state.draining:
        text = "New items wait until the running ones have ended, and the job then gets a new JobSet."
        return {"draining": f"{state.draining.cause} {text}"}
    if not state.predecessors or state.replacement or state.own_restarts:
        return {}
    reason = replacement_reason(state.predecessors.replacement)
    return {reason.key: reason.message}


def _item_facts(state: JobState) -> dict[str, str]:
    """Return why each of the latest items of a work queue failed."""
    if not state.items or state.replacement:
        return {}
    ended = (each for each in failed_ranks(state, state.restarts) if each.has_ended)
    failures = [each for each in ended if state.items.is_within_limit(each.pod)]
    if state.draining and state.draining.is_out_of_memory:  # Such an item runs again, with more memory.
        failures = [each for each in failures if not each.pod.was_oom_killed]
    failures.sort(key=lambda each: each.pod.active_at)
    final = {rank.uid for rank in state.failed_items}
    facts = {}
    for failed in failures[-MAX_ITEM_FACTS:]:
        then = (
            "It has no restart left, and the others go on." if failed.pod.uid in final else "It runs again."
        )
        failure = describe_first_failure(failed, "An item did not finish:", {})
        facts[failed.pod.uid] = f"{failure.summary} {then}"
    return facts


def _running_facts(state: JobState) -> dict[str, str]:
    facts = _started_facts(state)
    earlier = state.predecessors
    # A job that has only waited for one entry after another has had no fault.
    has_only_waited = state.entries and not (state.restarts or (earlier and earlier.losses))
    if earlier and not (state.own_restarts or has_only_waited or earlier.replacement.entries):
        started_at = sorted(rank.active_at for rank in state.ranks if rank.phase != PENDING)[: state.size][-1]
        took = duration(max(started_at - earlier.replacement.noticed_at, 0))
        nodes = sorted({rank.node for rank in state.ranks if rank.node})
        where = f" on {', '.join(nodes)}" if len(nodes) <= MAX_NAMED_NODES else ""
        facts[f"recovered {earlier.count}"] = (
            f"The job is running again{where}, {took} after the fault was noticed."
        )
    return facts


def _started_facts(state: JobState) -> dict[str, str]:
    key, size, started = f"running {state.restarts}", state.size, state.expected_size
    if started < size:
        message = f"{started} of its {size} ranks have started. The others depend on those."
        return {f"{key} {started}": message}
    if state.has_stages:
        return {key: f"All {size} ranks have started."}
    return {key: "Its one rank is running." if size == 1 else f"All {size} ranks are running."}
