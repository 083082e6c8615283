"""The connection to a cluster, and a few verbs for what runs on it."""

import os
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from airflow.sdk import BaseHook

from airflow_provider_konduktor._core.checks.check import FAILED, OFF, Check
from airflow_provider_konduktor._core.jobs.actions import lookup, stop, suspension
from airflow_provider_konduktor._core.jobs.actions.submit import submit
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, JobSummary
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.credentials import load_configuration
from airflow_provider_konduktor._core.nodes.gpu_capacity import GpuCount, count_gpus
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.serving.lookup import summary_of
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutRef
from airflow_provider_konduktor._core.spec.source import Spec
from airflow_provider_konduktor._runtime.admin import log_download
from airflow_provider_konduktor._runtime.admin.checks import run_checks
from airflow_provider_konduktor._runtime.arguments import (
    DEFAULT_CONN_ID,
    LogRanks,
    Seconds,
    check_seconds,
    chosen_ranks,
)
from airflow_provider_konduktor._runtime.connection.session import Connector
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.prepare.build import objects_to_submit
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from airflow_provider_konduktor._runtime.reporting import event_logger


class KonduktorHook(BaseHook):
    """A Kubernetes cluster with the JobSet controller.

    Each verb's `namespace` defaults to the connection's, and then to that of the credentials. With a
    `uid`, a verb means that very JobSet, and not a later one of the same name.

    Args:
        konduktor_conn_id: A `konduktor` or `kubernetes` connection. None uses the credentials of the
            pod that this runs in, or else the default kubeconfig.
    """

    conn_name_attr = "konduktor_conn_id"
    default_conn_name = DEFAULT_CONN_ID
    conn_type = "konduktor"
    hook_name = "Konduktor"

    def __init__(self, konduktor_conn_id: str | None = DEFAULT_CONN_ID) -> None:
        super().__init__()
        self.konduktor_conn_id = konduktor_conn_id

    @cached_property
    def _connector(self) -> Connector:
        return Connector(lambda: load_settings(self.konduktor_conn_id))

    def get_conn(self) -> Any:
        """An official `kubernetes.client.ApiClient`. The process's default configuration stays as it is."""
        from kubernetes.client import ApiClient

        return ApiClient(load_configuration(self._connector.settings.access)[0])

    def test_connection(self) -> tuple[bool, str]:
        """The checks that have failed, each with its remedy. If none has, what was found."""
        checks = self.check()
        if failed := [each for each in checks if each.status == FAILED]:
            return False, "\n".join(map(str, failed))
        return True, "\n".join(str(each) for each in checks if each.status != OFF)

    def check(self, *, namespace: str | None = None) -> list[Check]:
        """What `KonduktorCheckOperator` checks. A failure is in the list, and is not raised."""
        return run_checks(lambda: self._connector.settings, namespace, self.log)

    def gpus(self) -> list[GpuCount]:
        """The cluster's accelerators by type."""
        with self._connector.open() as (session, _):
            return session.call(count_gpus, self._connector.settings.gpu_formats())

    def launch(
        self,
        spec: Spec,
        *,
        envs: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        context: Mapping[str, Any] | None = None,
        secret_envs: Mapping[str, str] | None = None,
        namespace: str | None = None,
        storage_conn_id: str | None = None,
    ) -> JobRef:
        """Start a new job at each call. The arguments are those of `render` and of the operator."""
        settings = self._connector.settings
        installation = settings.installation()
        plan = plan_of(
            spec, envs, overrides, context, installation, settings.defaults, secret_envs, serves=False
        )
        with self._connector.open(namespace or plan.namespace) as (session, namespace):
            identity = plan.identity(new_token(), namespace)
            return session.call(submit, objects_to_submit(session, plan, identity, storage_conn_id, self.log))

    def get_job(
        self, name: str, *, namespace: str | None = None, uid: str | None = None
    ) -> JobSummary | None:
        """The JobSet's present state, or None if there is none. Only `wait` reads the result."""
        with self._connector.open(namespace) as (session, namespace):
            state = session.call(lookup.get_state, JobRef(name, namespace, uid))
        return state.summary(time.time()) if state else None

    def list_jobs(self, *, namespace: str | None = None, label_selector: str = "") -> list[JobSummary]:
        """Every JobSet in the namespace, ours or not."""
        with self._connector.open(namespace) as (session, namespace):
            states = session.call(lookup.list_states, namespace, label_selector)
        return [state.summary(time.time()) for state in states]

    def wait(
        self,
        name: str,
        *,
        namespace: str | None = None,
        uid: str | None = None,
        log_ranks: LogRanks = (),
        timeout: Seconds = None,
    ) -> JobSummary:
        """Follow the JobSet until it ends. It stops nothing.

        Raises:
            JobFailed: If the job did.
            TimeoutError: If `timeout` passes first.
        """
        how = JobMonitorOptions(chosen_ranks(log_ranks), seconds=check_seconds("timeout", timeout))
        with self._connector.open(namespace) as (session, namespace):
            outcome = session.follow(JobRef(name, namespace, uid), how, event_logger(self.log))
        if outcome is None:
            raise TimeoutError(f"{name} did not end within {how.seconds:g} s.")
        if outcome.failure:
            raise outcome.failure.error()
        return outcome.job

    def logs(
        self,
        name: str,
        *,
        namespace: str | None = None,
        uid: str | None = None,
        rank: int = 0,
        tail: int | None = None,
    ) -> list[str]:
        """What a rank has printed so far, or the last `tail` lines of it.

        With no log store, that is what its present pod has.
        """
        with self._connector.open(namespace) as (session, namespace):
            ref = JobRef(name, namespace, uid)
            if not self._connector.settings.log_store:
                return session.call(lookup.rank_log, ref, rank, tail)
            return log_download.rank_lines(
                session, log_download.find(session, ref, self.log), rank, tail, self.log
            )

    def download_logs(
        self,
        name: str,
        destination: str | os.PathLike[str] | None = None,
        *,
        namespace: str | None = None,
        uid: str | None = None,
        storage_conn_id: str | None = None,
        since: Seconds = None,
        store_delay: Seconds = None,
    ) -> log_download.DownloadedLogs:
        """As `JobSetLogsOperator`, but by default it does not wait for the store."""
        back, delay = check_seconds("since", since), check_seconds("store_delay", store_delay or None) or 0
        with self._connector.open(namespace) as (session, namespace):
            ref = JobRef(name, namespace, uid)
            return log_download.download_logs(
                session, ref, destination, storage_conn_id, back, delay, self.log
            )

    def suspend(self, name: str, *, namespace: str | None = None, uid: str | None = None) -> None:
        """Stop the JobSet's pods until it is resumed, and return once they have stopped."""
        with self._connector.open(namespace) as (session, namespace):
            self.log.info("%s", session.call(suspension.suspend, JobRef(name, namespace, uid)))

    def resume(self, name: str, *, namespace: str | None = None, uid: str | None = None) -> None:
        """Let a suspended JobSet run again. It does not wait for that, which under Kueue may take long."""
        with self._connector.open(namespace) as (session, namespace):
            self.log.info("%s", session.call(suspension.resume, JobRef(name, namespace, uid)))

    def delete(self, name: str, *, namespace: str | None = None, uid: str | None = None) -> None:
        """Stop the JobSet, and return once its pods are gone. One that does not exist is no error."""
        with self._connector.open(namespace) as (session, namespace):
            if session.call(stop.delete_and_wait, JobRef(name, namespace, uid)):
                self.log.info("%s is deleted, and its pods are gone.", name)
            else:
                self.log.info("There is no JobSet %s/%s to delete.", namespace, name)

    def get_deployment(self, name: str, *, namespace: str | None = None) -> DeploymentSummary | None:
        """Any Deployment's present state, or None if there is none."""
        with self._connector.open(namespace) as (session, namespace):
            return session.call(summary_of, RolloutRef(name, namespace))
