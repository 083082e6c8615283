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
from airflow_provider_konduktor._core.jobs.actions.submit import repair, submit
from airflow_provider_konduktor._core.jobs.recovery.blame import ended_failures
from airflow_provider_konduktor._core.jobs.recovery.cluster_nodes import has_other_nodes
from airflow_provider_konduktor._core.jobs.recovery.decisions import ended_with_their_nodes
from airflow_provider_konduktor._core.jobs.status import node_failures
from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.node_failures import NodeFailure
from airflow_provider_konduktor._core.jobs.status.outcome import DELETED, FAILED, JobRef
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import summarize
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.conventions import Object, variables
from airflow_provider_konduktor._core.manifests.files import COMMIT
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.shared_storage import (
    claims_deleted_with,
    describe_wait_for_lost,
    unfenced_storage,
)
from airflow_provider_konduktor._core.plan.job import Plan, new_token
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._runtime.connection.session import Interrupted, Session
from airflow_provider_konduktor._runtime.metrics import STOPPED, emit_metrics
from airflow_provider_konduktor._runtime.prepare.build import objects_to_submit
from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
from airflow_provider_konduktor._runtime.prepare.plan import origin_of, plan_run
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker.submission_record import Submission, SubmissionRecord
from airflow_provider_konduktor.exceptions import SpecError


class Adoption:
    """This class adopts the job of an earlier try, or stops that job if necessary and creates a new one."""

    def __init__(
        self, options: SpecOptions, task: TaskHandle, submission: Submission, session: Session
    ) -> None:
        self._options = options
        self._context = task.context
        self._log = task.log
        self._submission = submission
        self._session = session

    def submit_or_adopt(self) -> JobRef:
        if (record := self._submission.record) is None:
            return self._submit()
        if not self._submission.was_cleared:  # The last try may have ended while its job had no JobSet.
            self._session.call(replacing.resume, record.ref)
        jobset = self._session.call(lookup.find_owned, record.ref, record.owner)
        if jobset is None and record.uid is None and not self._submission.was_cleared:
            # An interrupted create request may still succeed. Reusing its name rules out a second job.
            return self._submit(unfinished=record)
        state = _state_of(self._session, jobset) if jobset else None
        if state and state.phase != DELETED and not self._submission.was_cleared:
            # The monitor replaces a JobSet that failed because a node rebooted.
            if (state.phase != FAILED or ended_with_their_nodes(state)) and not record.reported:
                return self._adopt(record, state.jobset)
            self._report_failure(record, state)
        else:
            self._stop(record, state)
        lost_pods = self._wait_for_pods(record)
        if record.uid is None:
            self._session.call(dependents.delete_unowned_dependents, record.ref, record.owner)
        return self._submit(lost_pods=lost_pods)

    def _report_failure(self, record: SubmissionRecord, state: JobState) -> None:
        self._log.info("From an earlier try: %s", diagnose(state, state.restarts, {}).summary)
        if not record.reported:
            emit_metrics(self._context["ti"], summarize(state, time.time()), FAILED)
            failures = node_failures.combined(
                *node_failures.stored_failures(state.jobset), *ended_failures(state, {})
            )
            self._submission.save(replace(record, reported=True, node_failures=list(map(asdict, failures))))

    def _stop(self, record: SubmissionRecord, state: JobState | None) -> None:
        """Delete what is left of an earlier try's job."""
        if stopped := self._session.call(stop.stop_if_owned, record.ref, record.owner):
            emit_metrics(self._context["ti"], self._session.call(stop.read_usage, stopped), STOPPED)
        elif state:
            self._session.call(stop.delete, state.ref)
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

    def _adopt(self, record: SubmissionRecord, jobset: Object) -> JobRef:
        self._log.info("Adopting JobSet %s/%s, from an earlier try.", record.namespace, record.name)
        missing = self._session.call(dependents.set_owner_of_dependents, jobset)
        ref = JobRef.of(jobset)
        if missing and not JobState(jobset, ()).is_over:
            self._repair(record, jobset, missing)
        self._submission.save(replace(record, uid=ref.uid))
        return ref

    def _repair(self, record: SubmissionRecord, jobset: Object, missing: set[str]) -> None:
        """Recreate the job's missing objects, such as its Secrets.

        Running pods do not need them, so a failed repair is only a warning, and the job goes on.
        """
        names = ", ".join(sorted(missing))
        try:
            plan = plan_run(self._options, self._context, self._session.settings, self._log)
            if plan.local_files:
                plan.local_files.prepare_resend(dict(variables(jobset)).get(COMMIT))
            objects = self._objects(plan, self._identity(plan, record.namespace, record))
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
    ) -> JobRef:
        plan = plan_run(self._options, self._context, self._session.settings, self._log)
        namespace = self._session.namespace(self._options.namespace or plan.namespace)
        if unfinished and unfinished.namespace != namespace:
            self._session.call(dependents.delete_unowned_dependents, unfinished.ref, unfinished.owner)
            unfinished = None
        identity = self._identity(plan, namespace, unfinished)
        objects = self._objects(plan, identity)
        failures = self._avoid_nodes(objects[-1], lost_pods)
        if lost_pods and unfenced_storage(objects[-1]):
            self._wait_for_lost_pods(objects[-1], lost_pods)
        record = SubmissionRecord(identity.token, identity.name, namespace, self._context["ti"].max_tries)
        record = replace(record, queue_timeout=plan.layers.queue_timeout, lineage=identity.continues)
        record = replace(
            record, sequence=identity.sequence, node_failures=[asdict(each) for each in failures]
        )
        self._submission.save(record)
        ref = self._session.call(submit, objects)
        self._submission.save(replace(record, uid=ref.uid))
        self._log.info("Created JobSet %s/%s.", ref.namespace, ref.name)
        return ref

    def _avoid_nodes(self, jobset: Object, lost_pods: Sequence[Object]) -> Sequence[NodeFailure]:
        """Make the JobSet avoid the lost and bad nodes of earlier tries, and return their failures."""
        last = self._submission.record
        stored = last.node_failures if last else []
        failures = [NodeFailure(**known_keys(NodeFailure, each)) for each in stored]
        bad = node_failures.bad_nodes(failures)
        if bad and not self._session.call(has_other_nodes, bad):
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

    def _identity(self, plan: Plan, namespace: str, record: SubmissionRecord | None) -> Identity:
        identity = plan.identity(new_token(), namespace, origin_of(self._context))
        identity = replace(identity, detached=not self._options.wait_for_completion)
        if record:
            return replace(
                identity,
                token=record.token,
                name=record.name,
                continues=record.lineage,
                sequence=record.sequence,
            )
        last = self._submission.record
        identity = replace(identity, sequence=last.sequence + 1 if last else 0)
        return replace(identity, continues=self._lineage_to_resume() if plan.resumes else None)

    def _lineage_to_resume(self) -> str | None:
        """Return the name under which the last try saved checkpoints, or None if that try succeeded."""
        if (last := self._submission.record) is None:
            return None
        if self._options.wait_for_completion:
            succeeded = bool(last.outcome and not last.outcome["failure"])
        else:
            succeeded = bool(last.uid and self._submission.was_cleared)
        return None if succeeded else (last.lineage or last.name)

    def _objects(self, plan: Plan, identity: Identity) -> list[Object]:
        return objects_to_submit(self._session, plan, identity, self._options.storage_conn_id, self._log)


def _state_of(session: Session, jobset: Object) -> JobState:
    """Return the JobSet's state, including its pods if it has ended.

    The pods tell why it ended, and may show a failure that the JobSet does not.
    """
    state = JobState(jobset, ())
    return (session.call(lookup.get_state, state.ref) or state) if state.end_condition else state
