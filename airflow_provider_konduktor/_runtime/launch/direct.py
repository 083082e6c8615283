"""Launch a job for a hook or a command, which has no later try and so keeps its record in memory."""

from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.actions.dependents import delete_unowned_dependents
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.fallback import has_its_nodes
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.plan.job import Plan, new_token
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.launch.builder import LaunchSettings
from airflow_provider_konduktor._runtime.launch.launcher import Launcher
from airflow_provider_konduktor._runtime.reporting import event_logger
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord


@dataclass
class _InMemory:
    record: SubmissionRecord | None = None

    def save(self, record: SubmissionRecord) -> None:
        self.record = record


class DirectLauncher(Launcher):
    def __init__(
        self, clusters: Clusters, plan: Plan, namespace: str | None, storage_conn_id: str | None, log: Logger
    ) -> None:
        super().__init__(clusters, LaunchSettings(lambda: plan, namespace, storage_conn_id), _InMemory(), log)

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(self.builder.plan.layers.queue_timeout if self.builder.plan.entries else None)

    def create(self) -> None:
        token = new_token()
        record = SubmissionRecord(token, self.builder.plan.identity(token, "").name, "", 0)
        self.submit(record, self.builder.prepare(record))

    def wait_for_a_cluster(self) -> None:
        """If the entries name several clusters, wait until one has given the job its nodes.

        Nothing else could move the job between them. If this raises, the job is stopped, since the caller
        would not know its name.
        """
        if self.record.cluster_count < 2:
            return
        options = JobMonitorOptions(timeouts=self.timeouts, recovers=True, until=has_its_nodes)
        try:
            outcome = self.follow(options, event_logger(self._log))
            if outcome and outcome.failure and (outcome.gave_up or outcome.was_deleted):
                raise outcome.failure.error()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        record = self.record
        self.session.call(stop.delete, record.ref)
        if record.uid is None:
            self.session.call(delete_unowned_dependents, record.ref, record.owner)
        self.location_writer.remove(record)
