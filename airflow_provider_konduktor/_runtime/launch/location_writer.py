"""Keep the Service that tells sensors and commands which other cluster a job or a server is in."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.kube.locations import Location
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, label_value
from airflow_provider_konduktor._core.spec.config import TTL_SECONDS
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.settings import installation_id
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor.exceptions import ClusterError


class LocationWriter:
    """Writes one object's Service in the task's own cluster. If that is down, none is written."""

    def __init__(self, clusters: Clusters, kind: str, namespace: str | None, log: Logger) -> None:
        self._clusters = clusters
        self._kind = kind
        self._explicit_namespace = namespace
        self._log = log
        self._is_moving = False

    def begin(self, record: SubmissionRecord) -> None:
        """Record that the object is about to be created or deleted in the cluster of `record`."""
        location = self._location(record, time.time())
        if self._is_moving:
            self._try(record, partial(self._update, location))
        else:
            self._is_moving = bool(self._try(record, partial(self._write, location)))

    def end(self, record: SubmissionRecord) -> bool:
        """Record that the object is in the cluster of `record`. Return False if it was stopped meanwhile."""
        was_moving, self._is_moving = self._is_moving, False
        # A patch can be repeated after a lost reply, and a delete could not tell that from a stop.
        exists = self._try(
            record, partial(self._update if was_moving else self._write, self._location(record, 0))
        )
        if exists and not record.connection:
            self._try(record, partial(self._delete, record.name))
        return exists is not False

    def remove(self, record: SubmissionRecord) -> None:
        """Delete the Service of an object that is gone, unless it leads to the job's logs in a log store."""
        leads_to_logs = self._kind == places.JOBSET and self._clusters.settings(record.connection).log_store
        if record.handover or (record.connection and not (leads_to_logs and record.uid)):
            self._try(record, partial(self._delete, record.name))

    def remove_stale(self, record: SubmissionRecord) -> None:
        """Delete the Services of earlier jobs in the same cluster whose JobSets have reached their TTL."""
        if None in self._clusters.down:
            return
        selector = ",".join(f"{key}={value}" for key, value in _labels().items())
        own, seconds = self._clusters.session(), timings.location_write_timeout
        with suppress(ClusterError, TimeoutError):
            for each in own.call(locations.list_all, self._namespace, selector, seconds=seconds):
                if each.connection == record.connection and time.time() > each.created_at + TTL_SECONDS:
                    places.delete_if_stale(self._clusters, each)

    @property
    def _namespace(self) -> str:
        return self._clusters.session().namespace(self._explicit_namespace)

    def _location(self, record: SubmissionRecord, moving_since: float) -> Location:
        return Location(
            self._kind,
            record.name,
            record.connection,
            record.namespace,
            record.uid,
            record.owner,
            moving_since,
        )

    def _write(self, location: Location) -> bool:
        seconds = timings.location_write_timeout
        self._clusters.session().call(locations.write, self._namespace, location, _labels(), seconds=seconds)
        return True

    def _update(self, location: Location) -> bool:
        seconds = timings.location_write_timeout
        return self._clusters.session().call(locations.update, self._namespace, location, seconds=seconds)

    def _delete(self, name: str) -> bool:
        seconds = timings.location_write_timeout
        return self._clusters.session().call(
            locations.delete, self._namespace, self._kind, name, seconds=seconds
        )

    def _try(self, record: SubmissionRecord, change: Callable[[], bool]) -> bool | None:
        # A brief fault is waited out, but a cluster that was down a moment ago must not delay each step.
        if not (None in self._clusters.down and (problem := self._clusters.outage())):
            try:
                return change()
            except (ClusterError, TimeoutError) as error:
                problem = str(error) or "It does not answer."
                self._clusters.down.add(None)
        if record.connection and record.uid:
            advice = f"Give sensors and commands the connection {record.connection}."
            self._log.warning(
                "The task's own cluster cannot record where %s is. %s %s", record.name, advice, problem
            )
        return None


def _labels() -> dict[str, str]:
    return {INSTALLATION_LABEL: label_value(name)} if (name := installation_id()) else {}
