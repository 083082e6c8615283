"""Create a job with one entry of its resources, and answer its monitor's requests for another.

A job that changes cluster keeps its name and its uid. The record is saved before each step, and names the
only cluster in which the job can have a JobSet:

    1. The monitor has stopped the job's pods. Save the handover.
    2. Delete the JobSet. If its cluster does not answer, the job stays there.
    3. Save the next cluster, with no uid. From now on, a later try may create the job only in that cluster.
    4. Create the job there, and save its uid.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Protocol

from airflow_provider_konduktor._core.conversions import from_json
from airflow_provider_konduktor._core.jobs.actions import replace as replacing
from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.actions.submit import submit
from airflow_provider_konduktor._core.jobs.recovery import fallback
from airflow_provider_konduktor._core.jobs.recovery.handover import Handover
from airflow_provider_konduktor._core.jobs.status.fallback import Need, jobs_ahead
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_NAME_LABEL, Object, variables
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.files import COMMIT
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.plan.fit import Fit, Room
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.plan.ranking import Choice, choose
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.places import JOBSET
from airflow_provider_konduktor._runtime.connection.session import Interrupted, OnEvent, Session
from airflow_provider_konduktor._runtime.launch.chooser import Chooser
from airflow_provider_konduktor._runtime.launch.forwarder import Forwarder
from airflow_provider_konduktor._runtime.prepare.build import objects_to_submit
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor.exceptions import KonduktorError, SpecError


class RecordStore(Protocol):
    record: SubmissionRecord | None

    def save(self, record: SubmissionRecord) -> None: ...


@dataclass(frozen=True)
class LaunchSettings:
    """The caller's arguments.

    Attributes:
        read_plan: Reads the task file. A try that adopts a job calls it only when it has to.
        on_created: Is called whenever the job has been created in a cluster.
    """

    read_plan: Callable[[], Plan]
    namespace: str | None
    storage_conn_id: str | None
    origin: Mapping[str, str] = field(default_factory=dict)
    detached: bool = False
    on_created: Callable[[SubmissionRecord], None] = lambda _: None


@dataclass(frozen=True)
class Target:
    """The objects to create in the cluster at the address `connection`, with the JobSet last."""

    connection: str | None
    objects: list[Object]
    entries: Entries | None


class Launcher:
    """Launches the job that `store` has the record of."""

    def __init__(self, clusters: Clusters, settings: LaunchSettings, store: RecordStore, log: Logger) -> None:
        self.forwarder = Forwarder(clusters, JOBSET, settings.namespace, log)
        self._clusters = clusters
        self._settings = settings
        self._store = store
        self._log = log
        # What was prepared before the job was told to stop, by the entry's index.
        self._prepared: dict[int, Target] = {}

    @cached_property
    def plan(self) -> Plan:
        return self._settings.read_plan()

    @property
    def record(self) -> SubmissionRecord:
        assert self._store.record
        return self._store.record

    @property
    def session(self) -> Session:
        """Return the session to the cluster that the job is in."""
        return self._clusters.session(self.record.connection)

    def has_place_for(self, record: SubmissionRecord) -> bool:
        """Return whether the task still allows the cluster and the namespace that the record names."""
        addresses = {entry.cluster for entry in self.plan.entries} or {None}
        return record.connection in addresses and self._namespace(record.connection) == record.namespace

    def prepare(self, record: SubmissionRecord, must_stay: bool = False) -> Target:
        """Choose an entry, in the record's cluster if the job `must_stay`, and build the job's objects."""
        handover = from_json(Handover, record.handover) if record.handover else None
        if handover:
            self._keep_commit(handover.variables)
        entries = self._described and replace(self._described, out_of_memory=record.out_of_memory)
        if entries and handover and handover.entries.all == entries.all:
            entries = handover.entries
        target = self._prepared.pop(handover.entries.current, None) if handover else None
        if not target or self._clusters.outage(target.connection):
            target = self.build(record, entries and self._choose(record, entries, must_stay))
        if handover:
            handover.apply(target.objects[-1])
        return target

    def build(
        self, record: SubmissionRecord, entries: Entries | None, namespace: str | None = None
    ) -> Target:
        """Return the job's objects with the current one of `entries`."""
        address = self._clusters.unless_own(entries.entry.connection) if entries else None
        session, storage = self._clusters.session(address), self._settings.storage_conn_id
        plan = self.plan.with_installation(session.settings.installation())
        entries = entries and replace(entries, since=time.time())
        identity = self._identity(record, namespace or self._namespace(address))
        objects = objects_to_submit(session, plan, identity, storage, self._log, entries)
        return Target(address, objects, entries)

    def rebuild(self, jobset: Object) -> list[Object]:
        """Return the objects of a running job again, from the task file as it is now."""
        self._keep_commit(dict(variables(jobset)))
        entries, namespace = Entries.of(jobset), jobset["metadata"]["namespace"]
        if entries:
            self._check_unchanged(entries)
        return self.build(self.record, entries, namespace).objects

    def submit(self, record: SubmissionRecord, target: Target) -> None:
        namespace, entries = target.objects[-1]["metadata"]["namespace"], target.entries
        record = replace(record, connection=target.connection, namespace=namespace, uid=None)
        record = replace(record, clusters=len({entry.connection for entry in entries.all}) if entries else 0)
        self._store.save(record)
        if record.connection or record.handover:
            self.forwarder.begin(record)
        if record.handover:
            last_uid = from_json(Handover, record.handover).predecessors.last_uid
            self.session.call(replacing.wait_for_garbage_collection, record.ref, last_uid)
        self.settle(self.session.call(submit, target.objects))
        where = f", with {entries.entry}" if entries else ""
        self._log.info("Created JobSet %s/%s%s.", namespace, record.name, where)
        self._settings.on_created(self.record)
        if record.connection:
            self.forwarder.remove_stale(record)

    def settle(self, ref: JobRef) -> None:
        """Record that the job's JobSet exists in the record's cluster."""
        record = self.record
        settled = replace(record, uid=ref.uid, handover=None)
        if (record.connection or record.handover) and not self.forwarder.end(settled):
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
        self.forwarder.begin(record)
        if self.session.call(stop.delete, record.ref) or is_retry:
            self.submit(record, self.prepare(record))
        else:  # Someone has deleted the job, which its monitor will report.
            self.forwarder.remove(record)
            self._store.save(replace(record, handover=None))

    def _choose(self, record: SubmissionRecord, entries: Entries, must_stay: bool) -> Entries:
        candidates = entries.usable()
        if must_stay:
            here = [
                index for index, entry in enumerate(self.plan.entries) if entry.cluster == record.connection
            ]
            candidates = [index for index in candidates if index in here] or here
        elif len(candidates) < len(entries.all) and not record.handover:
            self._log.info("The entries with as little memory as an earlier try ran out of are left out.")
        return replace(entries, current=self._chooser(entries, record).first(candidates, self._log))

    def _choose_next(self, need: Need) -> None:
        """Choose among the entries of all clusters, and store the choice on the JobSet."""
        entries, session = need.entries, self.session
        if entries.out_of_memory != self.record.out_of_memory:
            self._store.save(replace(self.record, out_of_memory=entries.out_of_memory))
        if (state := session.call(fallback.state_with_need, self.record.ref, need)) is None:
            return
        fits = session.call(fallback.fits_in_cluster, state, need)
        choice = self._choose_among_clusters(state, need, fits)
        if session.call(fallback.store_choice, self.record.ref, need, choice):
            for text in fallback.describe_choice(need, choice):
                self._log.info("%s", text)

    def _choose_among_clusters(self, state: JobState, need: Need, fits: dict[int, Fit]) -> Choice:
        """Choose an entry, given the `fits` of those in the job's own cluster.

        The job gives up its place only for a cluster that is known to accept it, so its objects are built
        first. Any error skips the entry, since the job can go on without it.
        """
        entries, chooser = need.entries, cache(lambda: self._chooser(need.entries, self.record))

        def fit_of(index: int) -> Fit:
            if index not in fits:
                with _skipping_on_error(fits, index):
                    self._check_unchanged(entries)
                    fits[index] = chooser().fit(index)
            return fits[index]

        while True:
            choice = choose(entries, need.candidates, fit_of, jobs_ahead(state))
            if (index := choice.index) is None or entries.is_in_same_cluster(index):
                return choice
            with _skipping_on_error(fits, index):
                self._keep_commit(dict(variables(state.jobset)))
                self._prepared = {index: self.build(self.record, replace(entries, current=index))}
                return choice

    def _check_unchanged(self, entries: Entries) -> None:
        if not (self._described and self._described.all == entries.all):
            raise SpecError("The task's resources have changed since the job was launched.")

    @cached_property
    def _described(self) -> Entries | None:
        return self.plan.describe_entries(self._clusters.own_id) if self.plan.entries else None

    def _chooser(self, entries: Entries, record: SubmissionRecord) -> Chooser:
        return Chooser(
            self._clusters, self.plan, entries, self._settings.namespace, (JOBSET_NAME_LABEL, record.name)
        )

    def _keep_commit(self, job_variables: Mapping[str, str]) -> None:
        if self.plan.local_files:
            self.plan.local_files.prepare_resend(job_variables.get(COMMIT))

    def _namespace(self, address: str | None) -> str:
        return self._clusters.session(address).namespace(self._settings.namespace or self.plan.namespace)

    def _identity(self, record: SubmissionRecord, namespace: str) -> Identity:
        identity = self.plan.identity(record.token, namespace, self._settings.origin)
        identity = replace(identity, name=record.name, detached=self._settings.detached)
        return replace(identity, continues=record.lineage, sequence=record.sequence)


@contextmanager
def _skipping_on_error(fits: dict[int, Fit], index: int) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except KonduktorError as error:
        fits[index] = Fit(Room.NEVER, str(error))
