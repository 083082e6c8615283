"""Create a job with one entry of its resources, and answer its monitor's requests for another.

A job that changes cluster keeps its name and its uid. The record is saved before each step, and names the
only cluster in which the job can have a JobSet:

    1. The monitor has stopped the job's pods. Save the handover, and build the next objects.
    2. Delete the JobSet. If its cluster does not answer, the job stays there.
    3. Save the next cluster, with no uid. From now on, a later try may create the job only in that cluster.
    4. Create the job there, and save its uid.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Protocol

from airflow_provider_konduktor._core.conversions import from_json
from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.actions.submit import submit
from airflow_provider_konduktor._core.jobs.recovery import fallback
from airflow_provider_konduktor._core.jobs.recovery.handover import Handover
from airflow_provider_konduktor._core.jobs.status.fallback import Need, Why
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import (
    pod_specs,
)
from airflow_provider_konduktor._core.plan.fit import Room
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.places import JOBSET
from airflow_provider_konduktor._runtime.connection.session import Interrupted, OnEvent, Session
from airflow_provider_konduktor._runtime.launch.builder import Builder, LaunchSettings, Target
from airflow_provider_konduktor._runtime.launch.location_writer import LocationWriter
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor.exceptions import KonduktorError


class RecordStore(Protocol):
    record: SubmissionRecord | None

    def save(self, record: SubmissionRecord) -> None: ...


class Launcher:
    """Launches the job that `store` has the record of."""

    def __init__(self, clusters: Clusters, settings: LaunchSettings, store: RecordStore, log: Logger) -> None:
        self.location_writer = LocationWriter(clusters, JOBSET, settings.namespace, log)
        self.builder = Builder(clusters, settings, log)
        self._clusters = clusters
        self._settings = settings
        self._store = store
        self._log = log

    @property
    def record(self) -> SubmissionRecord:
        assert self._store.record
        return self._store.record

    @property
    def session(self) -> Session:
        """Return the session to the cluster that the job is in."""
        return self._clusters.session(self.record.connection)

    def submit(self, record: SubmissionRecord, target: Target) -> None:
        namespace, entries = target.objects[-1]["metadata"]["namespace"], target.entries
        record = replace(record, connection=target.connection, namespace=namespace, uid=None)
        record = replace(
            record, cluster_count=len({entry.connection for entry in entries.all}) if entries else 0
        )
        if record.cluster_count > 1:
            record = replace(
                record, grace_seconds=pod_specs(target.objects[-1])[0]["terminationGracePeriodSeconds"]
            )
        self._store.save(record)
        if record.connection or record.handover:
            self.location_writer.begin(record)
        if record.handover:
            last_uid = from_json(Handover, record.handover).predecessors.last_uid
            self.session.call(replacing.wait_for_garbage_collection, record.ref, last_uid)
        self.settle(self.session.call(submit, target.objects))
        where = f", with {entries.entry}" if entries else ""
        self._log.info("Created JobSet %s/%s%s.", namespace, record.name, where)
        self._settings.on_created(self.record)
        if record.connection:
            self.location_writer.remove_stale(record)

    def settle(self, ref: JobRef) -> None:
        """Record that the job's JobSet exists in the record's cluster."""
        record = self.record
        settled = replace(record, uid=ref.uid, handover=None)
        if (record.connection or record.handover) and not self.location_writer.end(settled):
            self.session.call(stop.delete, ref)
        self._store.save(settled)

    def follow(self, options: JobMonitorOptions, on_event: OnEvent) -> Outcome | None:
        """Follow the job from entry to entry, until it ends or `options` end the wait."""
        until = time.monotonic() + (math.inf if options.seconds is None else options.seconds)
        options, on_event = replace(options, is_launcher=True), options.position.tracking(on_event)
        while (outcome := self.session.follow(self.record.ref, options, on_event)) and outcome.request:
            self.answer(outcome.request)
            if time.monotonic() >= until:
                return None
        return outcome

    def answer(self, data: Mapping[str, Any]) -> None:
        """Do what a monitor has asked for."""
        request = from_json(fallback.LauncherRequest, data)
        if request.need:
            self._choose_next(request.need)
        elif request.handover:
            self._store.save(replace(self.record, handover=asdict(request.handover)))
            self.move()

    def move(self, is_retry: bool = False) -> None:
        """Take a job whose pods have stopped to the cluster of its next entry."""
        record = self.record
        if (target := self._target_of_move(record)) is None:
            self.location_writer.end(replace(record, handover=None))
            self._store.save(replace(record, handover=None))
            return
        self.location_writer.begin(record)
        if self.session.call(stop.delete, record.ref) or is_retry:
            self.submit(record, target)
        else:  # Someone has deleted the job, which its monitor will report.
            self.location_writer.remove(record)
            self._store.save(replace(record, handover=None))

    def _target_of_move(self, record: SubmissionRecord) -> Target | None:
        """Build the next objects while the JobSet still exists, or have the job stay and return None."""
        try:
            self.builder.check_unchanged(from_json(Handover, record.handover).entries)
            return self.builder.prepare(record)
        except Interrupted:
            raise
        except KonduktorError as error:
            if not self.session.call(fallback.stay_in_cluster, record.ref):
                return self.builder.prepare(record)  # An earlier try has already deleted the JobSet.
            self._log.warning("%s stays in its cluster. %s", record.name, error)
            return None

    def _choose_next(self, need: Need) -> None:
        """Choose among the entries of all clusters, and store the choice on the JobSet."""
        session, give_up_at = self.session, time.monotonic() + self._clusters.retry_timeout
        if need.entries.out_of_memory != self.record.out_of_memory:
            self._store.save(replace(self.record, out_of_memory=need.entries.out_of_memory))
        while state := session.call(fallback.state_with_need, self.record.ref, need):
            fits = session.call(fallback.fits_in_cluster, state, need)
            choice = self.builder.choose_next(self.record, state, need, fits)
            # A job that only waits is looked at again anyway. Any other would fail for a brief outage.
            may_yet_answer = any(fit.room is Room.UNREACHABLE for fit in fits.values())
            if (
                choice.index is None
                and may_yet_answer
                and need.why is not Why.WAITED
                and time.monotonic() < give_up_at
            ):
                session.sleep(timings.cluster_probe_timeout)
                continue
            if session.call(fallback.store_choice, self.record.ref, need, choice):
                for text in fallback.describe_choice(need, choice):
                    self._log.info("%s", text)
            return
