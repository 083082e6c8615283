"""Suspend, resume or delete a JobSet, or download its logs, whoever created it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor._runtime.arguments import Seconds, check_name, check_seconds
from airflow_provider_konduktor.operators.base import ClusterOperator


class _JobSetOperator(ClusterOperator):
    """An operator that calls one method of `KonduktorHook` on one JobSet.

    Args:
        name: The JobSet's name. Templated.
        uid: The JobSet's UID. If given, a later JobSet with the same name is not affected. Templated.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The JobSet's namespace. Defaults to the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")
    _hook_method: str

    def __init__(self, *, name: str, uid: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.uid = uid

    def execute(self, context: Context) -> Any:
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        method = getattr(KonduktorHook(self.konduktor_conn_id), self._hook_method)
        method(check_name(self.name), namespace=self.namespace, uid=self.uid)


class JobSetSuspendOperator(_JobSetOperator):
    """Suspend a JobSet, and wait until its pods have stopped.

    Under Kueue, the job also gives back its quota. The arguments are those of `JobSetDeleteOperator`.
    """

    _hook_method = "suspend"


class JobSetResumeOperator(_JobSetOperator):
    """Resume a suspended JobSet, without waiting for it to run.

    Under Kueue, the job goes back into its queue. The arguments are those of `JobSetDeleteOperator`.
    """

    _hook_method = "resume"


class JobSetDeleteOperator(_JobSetOperator):
    """Delete a JobSet, and wait until its pods are gone.

    The task also succeeds if the JobSet does not exist.

    Args:
        name: The JobSet's name. Templated.
        uid: The JobSet's UID. If given, a later JobSet with the same name is not affected. Templated.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The JobSet's namespace. Defaults to the connection's. Templated.
    """

    _hook_method = "delete"


class JobSetLogsOperator(_JobSetOperator):
    """Download every rank's log to a folder or a bucket, from the pods and the connection's log store.

    It returns the job's `name` and `namespace`, and the `location` and `files` of its logs. It also takes
    `uid`, `konduktor_conn_id` and `namespace`, as `JobSetDeleteOperator` does. See docs/guides/logs.md.

    Args:
        name: The JobSet's name, or the `name` in a task file, which means its latest job. Templated.
        destination: A folder, or a URL in a bucket, in which the job gets a folder of its own. Defaults to
            `logs` in the connection's bucket. Templated.
        storage_conn_id: The connection for the bucket. See `KonduktorStorageHook`. Defaults to the one that
            the Konduktor connection names.
        since: How far back to search the log store if the JobSet is gone. Defaults to 29 days.
        store_delay: How long to wait for the last lines to reach the log store if the JobSet is gone.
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
