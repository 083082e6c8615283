"""Run a task file or a JobSet manifest as a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from airflow_provider_konduktor._runtime import arguments
from airflow_provider_konduktor.operators.base import DEFER_OR_RETRY, SpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
    from airflow_provider_konduktor._runtime.worker.job_run import JobRun


OnFinishAction = Literal["delete_succeeded", "keep", "delete"]


class KonduktorLaunchOperator(SpecOperator):
    """Run a task file or a JobSet manifest as a job, stream its log, and return its summary and result.

    A retry adopts the job of the previous try, unless that job failed. The job is stopped if you clear the
    task, or mark it as failed or successful. Timeouts are in seconds, or timedeltas. See
    docs/guides/retries.md.

    Args:
        spec: The task file or manifest, as a path (absolute, or relative to the DAG file), YAML text, or a
            dict. Both the argument and the file are templated, unless you wrap the argument in `literal()`.
        envs: Environment variables to add to the file's `envs`. Their values become text. Templated.
        overrides: Keys to merge over the file, such as `{"num_nodes": 4}`. Templated.
        secret_envs: Environment variables whose values are secret, each with where its value is stored:
            `"variable:hf_token"`, `"connection:db.password"`, or `"secret:name/key"` for a Kubernetes Secret.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The job's namespace. Defaults to the manifest's, and then to the connection's. Templated.
        storage_conn_id: The connection for buckets. See `KonduktorStorageHook`. Defaults to the one that the
            Konduktor connection names.
        wait_for_completion: If false, return the job's name, namespace and uid as soon as it is created. If
            the entries of its resources name several clusters, return once one has given it its nodes.
        deferrable: If true, wait in the triggerer, so that a job of several days depends on no worker.
        queue_timeout: How long the job may wait with no rank on a node. Defaults to `provision_timeout`.
            With several entries of resources, it is how long the job may take to get all its nodes.
        startup_timeout: How long it may take from when the first rank is scheduled until every rank runs.
        log_ranks: The ranks whose logs to stream, or "all". The last lines of a failed rank are always shown.
        on_finish_action: What to do with a JobSet that completed or failed: "delete_succeeded", "keep" or
            "delete". Kubernetes deletes a JobSet that was kept after 7 days.
    """

    template_fields: Sequence[str] = ("spec", "envs", "overrides", "namespace")
    template_fields_renderers = {"envs": "json", "overrides": "json"}  # noqa: RUF012
    serves = False

    def __init__(
        self,
        *,
        queue_timeout: arguments.Seconds = None,
        log_ranks: arguments.LogRanks = (0,),
        on_finish_action: OnFinishAction = "delete_succeeded",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.on_finish_action = arguments.check_choice("on_finish_action", on_finish_action, OnFinishAction)
        self.queue_timeout = arguments.check_seconds("queue_timeout", queue_timeout)
        self.log_ranks = arguments.check_log_ranks(log_ranks)

    def execute(self, context: Context) -> Any:
        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning(f"If this worker is lost, nothing will follow the job. {DEFER_OR_RETRY}")
        with self._run(context) as run:
            run.submit_or_adopt()
            if not run.must_wait:
                return self._finish(context, run, None)
            if self.deferrable and not run.outcome:
                self._defer(context, run)
            return self._finish(context, run, run.outcome or run.follow())

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        with self._run(context, resumed=True) as run:
            if (outcome := run.resume(event)) is None:
                self._defer(context, run)
            return self._finish(context, run, outcome)

    def _defer(self, context: Context, run: JobRun) -> NoReturn:
        from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

        job = run.record
        trigger = JobSetTrigger(
            job.name,
            job.namespace,
            job.connection or self.konduktor_conn_id,
            uid=job.uid,
            log_ranks=self.log_ranks,
            queue_timeout=run.queue_timeout,
            startup_timeout=self.startup_timeout,
            owns_job=True,
            task_connection=run.task_connection,
            until_scheduled=not self.wait_for_completion,
        )
        self._defer_to(trigger, context, self._time_left(context), run.position)

    def _finish(self, context: Context, run: JobRun, outcome: Outcome | None) -> Any:
        summary = run.finish(outcome) if outcome and self.wait_for_completion else run.detach(outcome)
        return self.publish_result(context, summary)

    def publish_result(self, context: Context, summary: dict[str, Any]) -> Any:
        """Pass the job's summary on to other tasks and DAGs, and return the task's value."""
        from airflow_provider_konduktor._runtime.reporting import publish

        return publish(self.log, context, summary)

    def _after_failed_deferral(self, context: Context, error: Exception) -> Any:
        with self._run(context, resumed=True) as run:
            return self._finish(context, run, run.recover_outcome(error))

    def _run(self, context: Context, resumed: bool = False) -> JobRun:
        from airflow_provider_konduktor._runtime.worker.job_run import JobRun, LaunchOptions

        return JobRun(self._options(LaunchOptions), self._task(context), resumed)
