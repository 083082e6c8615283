"""Suspend, resume or delete any JobSet, ours or not, or download its logs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor._runtime.arguments import Seconds, check_name, check_seconds
from airflow_provider_konduktor.operators.base import ClusterOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class _JobSetOperator(ClusterOperator):
    """Does to one JobSet what the hook's verb of that name does.

    Args:
        name: The JobSet's name. Templated.
        uid: Mean that very JobSet, and not a later one of the same name. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")
    _verb: str

    def __init__(self, *, name: str, uid: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.uid = uid

    def execute(self, context: Context) -> Any:
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        verb = getattr(KonduktorHook(self.konduktor_conn_id), self._verb)
        verb(check_name(self.name), namespace=self.namespace, uid=self.uid)


class JobSetSuspendOperator(_JobSetOperator):
    """Suspend a JobSet, and end once its pods have stopped. Under Kueue it also gives back its quota."""

    _verb = "suspend"


class JobSetResumeOperator(_JobSetOperator):
    """Let a suspended JobSet run again. Under Kueue it goes back into its queue."""

    _verb = "resume"


class JobSetDeleteOperator(_JobSetOperator):
    """Delete a JobSet, and end once its pods are gone. One that does not exist is no error."""

    _verb = "delete"


class JobSetLogsOperator(_JobSetOperator):
    """Download every rank's log to a folder or a bucket, from its pods and from the connection's log store.

    It returns the job's `name` and `namespace`, and its logs' `location` and `files`. See docs/logs.md.

    Args:
        name: The JobSet's name, or a task file's `name` for the latest job of that. Templated.
        destination: A folder, or a URL in a bucket. The job gets a folder in it. By default `logs` in the
            connection's bucket. Templated.
        storage_conn_id: As for `KonduktorStorageHook`. By default the connection's.
        since: How far back to look in the store for a JobSet that is gone. By default 29 days.
        store_delay: How long to let the store take in the last lines of a JobSet that is gone.
    """

    template_fields: Sequence[str] = (*_JobSetOperator.template_fields, "destination")

    def __init__(
        self,
        *,
        destination: str | os.PathLike[str] | None = None,
        storage_conn_id: str | None = None,
        since: Seconds = None,
        store_delay: Seconds = 15,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True
        self.destination = destination
        self.storage_conn_id = storage_conn_id
        self.since = check_seconds("since", since)
        self.store_delay = check_seconds("store_delay", store_delay or None)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        logs = KonduktorHook(self.konduktor_conn_id).download_logs(
            check_name(self.name),
            self.destination,
            namespace=self.namespace,
            uid=self.uid,
            storage_conn_id=self.storage_conn_id,
            since=self.since,
            store_delay=self.store_delay,
        )
        return asdict(logs)
