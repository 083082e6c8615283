"""Create a task's job, or adopt the job of an earlier try.

A task instance must never have two jobs running. A try therefore saves a `SubmissionRecord` before it creates
anything. The next try looks up the job in that record, and either adopts it or makes sure that it has ended.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.jobs.actions import dependents, lookup, stop
from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.actions.submit import repair
from airflow_provider_konduktor._core.jobs.recovery.blame import ended_failures
from airflow_provider_konduktor._core.jobs.recovery.cluster_nodes import has_other_nodes
from airflow_provider_konduktor._core.jobs.recovery.decisions import ended_with_their_nodes
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.fallback import may_go_on, need_of
from airflow_provider_konduktor._core.jobs.status.node_failures import NodeFailure
from airflow_provider_konduktor._core.jobs.status.outcome import DELETED, FAILED, JobRef
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import summarize
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.shared_storage import (
    claims_deleted_with,
    describe_wait_for_lost,
    unfenced_storage,
)
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Interrupted, Session
from airflow_provider_konduktor._runtime.launch.launcher import Launcher
from airflow_provider_konduktor._runtime.metrics import STOPPED, emit_metrics
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.submission_record import Submission, SubmissionRecord
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor.exceptions import SpecError


class Adoption:
    """This class adopts the job of an earlier try, or stops that job if necessary and creates a new one."""

    def __init__(
        self,
        options: SpecOptions,
        task: TaskHandle,
        submission: Submission,
        clusters: Clusters,
        launcher: Launcher,
    ) -> None:
        self._options = options
        self._context = task.context
        self._log = task.log
        self._submission = submission
        self._clusters = clusters
        self._launcher = launcher

    @property
    def _session(self) -> Session:
        return self._launcher.session

    def submit_or_adopt(self) -> None:
        record, was_cleared = self._submission.record, self._submission.was_cleared
        if record is None:
            return self._submit()
        if self._can_leave_unchecked(record):
            return self._submit(unchecked=record)
        if record.handover and record.uid and not was_cleared:
            self._log.info("An earlier try was moving %s to another cluster.", record.name)
            return self._launcher.move(is_retry=True)
        if not was_cleared:  # The last try may have ended while its job had no JobSet.
            self._session.call(replacing.resume, record.ref)
        jobset = self._session.call(lookup.find_owned, record.ref, record.owner)
        if jobset is None and record.uid is None and not was_cleared:
            # An interrupted create request may still succeed. Reusing its name rules out a second job.
            return self._submit(unfinished=record)
        state = _state_of(self._session, jobset) if jobset else None
        if state and state.phase != DELETED and not was_cleared:
            # The monitor replaces a JobSet that failed because a node rebooted, or for lack of memory.
            if (
                state.phase != FAILED or ended_with_their_nodes(state) or may_go_on(state)
            ) and not record.reported:
                return self._adopt(record, state.jobset)
            self._report_failure(record, state)
        else:
            self._stop(record, state)
        lost_pods = self._wait_for_pods(record)
        if record.uid is None:
            self._session.call(dependents.delete_unowned_dependents, record.ref, record.owner)
        return self._submit(lost_pods=lost_pods)

    def _can_leave_unchecked(self, record: SubmissionRecord) -> bool:
        """Return whether the last job's cluster is down, and that job is known to have no pods any more.

        A job that may be running keeps the task in its cluster, however long that cluster is down.
        """
        if not (record.ended_at and self._clusters.outage(record.connection)):
            return False
        self._log.info("The cluster of %s does not answer. That job has ended.", record.name)
        self._clusters.session().sleep(record.ended_at + record.grace_seconds - time.time())
        return bool(self._clusters.outage(record.connection))

    def _report_failure(self, record: SubmissionRecord, state: JobState) -> None:
        self._log.info("From an earlier try: %s", diagnose(state, state.restarts, {}).summary)
        if not record.reported:
            emit_metrics(self._context["ti"], summarize(state, time.time()), FAILED)
            failures = node_failures.combined(
                *node_failures.stored_failures(state.jobset), *ended_failures(state, {})
            )
            if need := need_of(state):
                record = replace(record, out_of_memory=need.entries.out_of_memory)
            self._submission.save(replace(record, reported=True, node_failures=list(map(asdict, failures))))

    def _stop(self, record: SubmissionRecord, state: JobState | None) -> None:
        """Delete what is left of an earlier try's job."""
        if stopped := self._session.call(stop.stop_if_owned, record.ref, record.owner):
            emit_metrics(self._context["ti"], self._session.call(stop.read_usage, stopped), STOPPED)
        elif state:
            self._session.call(stop.delete, state.ref)
        self._launcher.location_writer.remove(record)
        if state or stopped:
            self._log.info(
                "Stopping %s, from an earlier try, and waiting until its pods are gone.", record.name
            )
        elif self._session.call(lookup.list_pods, record.ref):
            self._log.info("The pods of %s, from an earlier try, are still stopping. Waiting.", record.name)

    def _wait_for_pods(self, record: SubmissionRecord) -> list[Object]:
        """Wait until the pods of an earlier try have stopped, and return those on lost nodes."""
        lost_pods = self._session.call(stop.wait_until_stopped, record.ref)
        for pod in map(Pod, lost_pods):
            self._log.info("The pod %s is on the node %s, which has stopped answering.", pod.name, pod.node)
        return lost_pods

    def _adopt(self, record: SubmissionRecord, jobset: Object) -> None:
        self._log.info("Adopting JobSet %s/%s, from an earlier try.", record.namespace, record.name)
        missing = self._session.call(dependents.set_owner_of_dependents, jobset)
        if missing and not JobState(jobset, ()).is_over:
            self._repair(record, jobset, missing)
        self._launcher.settle(JobRef.of(jobset))

    def _repair(self, record: SubmissionRecord, jobset: Object, missing: set[str]) -> None:
        """Recreate the job's missing objects, such as its Secrets.

        Running pods do not need them, so a failed repair is only a warning, and the job goes on.
        """
        names = ", ".join(sorted(missing))
        try:
            objects = self._launcher.builder.rebuild(record, jobset)
            if unavailable := self._session.call(repair, jobset, objects, missing):
                raise SpecError(f"The task file no longer gives {', '.join(sorted(unavailable))}.")
        except Interrupted:
            raise
        except Exception as error:
            self._log.warning("The job has lost %s, and no new pod of it can start. %s", names, error)
        else:
            self._log.info("The job had lost %s. Made again from the task file as it is now.", names)

    def _submit(
        self,
        unfinished: SubmissionRecord | None = None,
        lost_pods: Sequence[Object] = (),
        unchecked: SubmissionRecord | None = None,
    ) -> None:
        launcher = self._launcher
        if unfinished and not launcher.builder.has_place_for(unfinished):
            self._session.call(dependents.delete_unowned_dependents, unfinished.ref, unfinished.owner)
            launcher.location_writer.remove(unfinished)
            unfinished = None
        record = unfinished or self._new_record()
        target = launcher.builder.prepare(record, must_stay=bool(unfinished))
        jobset = target.objects[-1]
        if unchecked and unchecked.connection == target.connection:  # Its cluster is back.
            lost_pods = self._wait_for_pods(unchecked)
        failures = self._avoid_nodes(self._clusters.session(target.connection), jobset, lost_pods)
        if lost_pods and unfenced_storage(jobset):
            self._wait_for_lost_pods(jobset, lost_pods)
        record = replace(record, queue_timeout=launcher.builder.plan.layers.queue_timeout)
        launcher.submit(replace(record, node_failures=[asdict(each) for each in failures]), target)

    def _new_record(self) -> SubmissionRecord:
        plan, last, token = self._launcher.builder.plan, self._submission.record, new_token()
        return SubmissionRecord(
            token,
            plan.identity(token, "").name,
            "",
            self._context["ti"].max_tries,
            lineage=self._lineage_to_resume() if plan.resumes else None,
            sequence=last.sequence + 1 if last else 0,
            # A person who clears the task has often changed it to need less memory.
            out_of_memory=last.out_of_memory if last and not self._submission.was_cleared else None,
        )

    def _avoid_nodes(
        self, session: Session, jobset: Object, lost_pods: Sequence[Object]
    ) -> Sequence[NodeFailure]:
        """Make the JobSet avoid the lost and bad nodes of earlier tries, and return their failures."""
        last = self._submission.record
        stored = last.node_failures if last else []
        failures = [NodeFailure(**known_keys(NodeFailure, each)) for each in stored]
        bad = node_failures.bad_nodes(failures)
        if bad and not session.call(has_other_nodes, bad):
            bad = {}
        lost = tuple({pod.node: None for pod in map(Pod, lost_pods) if pod.node and not pod.marked_lost_at})
        if self._options.wait_for_completion and not claims_deleted_with(jobset):
            AvoidedNodes(lost, tuple(bad)).apply(jobset)
        else:  # Only a replacement can drop a requirement that the job cannot meet.
            AvoidedNodes(last_resort=(*lost, *bad)).apply(jobset)
        if failures:
            jobset["metadata"]["annotations"] |= node_failures.as_annotation(failures)
        if bad:
            self._log.info("%s", node_failures.describe_bad_nodes(bad))
        return failures

    def _wait_for_lost_pods(self, jobset: Object, lost_pods: Sequence[Object]) -> None:
        assert self._submission.record
        self._log.info("%s", describe_wait_for_lost(jobset, lost_pods[0]))
        self._session.call(stop.wait_for_lost_pods, self._submission.record.ref)

    def _lineage_to_resume(self) -> str | None:
        """Return the name under which the last try saved checkpoints, or None if that try succeeded."""
        if (last := self._submission.record) is None:
            return None
        if self._options.wait_for_completion:
            succeeded = bool(last.outcome and not last.outcome["failure"])
        else:
            succeeded = bool(last.uid and self._submission.was_cleared)
        return None if succeeded else (last.lineage or last.name)


def _state_of(session: Session, jobset: Object) -> JobState:
    """Return the JobSet's state, including its pods if it has ended.

    The pods tell why it ended, and may show a failure that the JobSet does not.
    """
    state = JobState(jobset, ())
    return (session.call(lookup.get_state, state.ref) or state) if state.end_condition else state
