"""Run a task file or a JobSet manifest as a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, get_args

from airflow_provider_konduktor._runtime.arguments import LogRanks, Seconds, check_log_ranks, check_seconds
from airflow_provider_konduktor.operators.base import DEFER_OR_RETRY, SpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_konduktor._runtime.worker.job_run import JobRun


OnFinishAction = Literal["delete_succeeded", "keep", "delete"]


class KonduktorLaunchOperator(SpecOperator):
    """Run a task file or a JobSet manifest, stream its log, and return its summary and result.

    A retry adopts the job of the try before it, unless that job failed. Ending the task stops the job. See
    docs/one-job.md.

    Args:
        spec: A path (absolute, or relative to the DAG file), YAML text, or a dict. Templated, and so
            is the file, unless it is wrapped in `literal()`.
        envs: Added to the file's `envs`, always as text. Templated.
        overrides: Merged over the file, such as `{"num_nodes": 4}`. Templated.
        secret_envs: For each variable, where its value is kept: `"variable:hf_token"`,
            `"connection:db.password"`, or `"secret:name/key"` for a Kubernetes Secret.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default a manifest's, and then the connection's. Templated.
        storage_conn_id: As for `KonduktorStorageHook`. By default the connection's.
        wait_for_completion: If false, return the job's name, namespace and uid at once.
        deferrable: Wait in the triggerer, where a job of days outlives any worker.
        queue_timeout: How long the job may go with no rank on a node. By default `provision_timeout`.
        startup_timeout: How long it may take from the first placed rank until every rank runs.
        log_ranks: The ranks whose logs to stream, or "all". A failing rank's last lines always show.
        on_finish_action: What becomes of a JobSet that ended by itself. A kept one goes after 7 days.
    """

    template_fields: Sequence[str] = ("spec", "envs", "overrides", "namespace")
    template_fields_renderers = {"envs": "json", "overrides": "json"}  # noqa: RUF012
    serves = False

    def __init__(
        self,
        *,
        queue_timeout: Seconds = None,
        log_ranks: LogRanks = (0,),
        on_finish_action: OnFinishAction = "delete_succeeded",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if on_finish_action not in (actions := get_args(OnFinishAction)):
            raise ValueError(
                f"on_finish_action must be one of {', '.join(actions)}, not {on_finish_action!r}."
            )
        self.queue_timeout = check_seconds("queue_timeout", queue_timeout)
        self.log_ranks = check_log_ranks(log_ranks)
        self.on_finish_action = on_finish_action

    def execute(self, context: Context) -> Any:
        from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning(f"If this worker is lost, nothing will follow the job. {DEFER_OR_RETRY}")
        with self._run(context) as run:
            job = run.submit_or_adopt()
            if not self.wait_for_completion:
                return self.publish_result(context, asdict(job))
            if self.deferrable and not run.outcome:
                trigger = JobSetTrigger(
                    job.name,
                    job.namespace,
                    self.konduktor_conn_id,
                    uid=job.uid,
                    log_ranks=self.log_ranks,
                    queue_timeout=run.queue_timeout,
                    startup_timeout=self.startup_timeout,
                    owns_job=True,
                )
                self._defer_to(trigger, context, self._time_left(context))
            return self.publish_result(context, run.finish(run.outcome or run.follow(job)))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from airflow_provider_konduktor._core.jobs.status.outcome import Outcome

        with self._run(context, resumed=True) as run:
            return self.publish_result(context, run.finish(Outcome.from_json(event)))

    def publish_result(self, context: Context, summary: dict[str, Any]) -> Any:
        """Pass the job's summary on to other tasks and DAGs, and return the task's value."""
        from airflow_provider_konduktor._runtime.reporting import publish

        return publish(self.log, context, summary)

    def _after_failed_deferral(self, context: Context, error: Exception) -> Any:
        with self._run(context, resumed=True) as run:
            return self.publish_result(context, run.finish(run.outcome_despite(error)))

    def _run(self, context: Context, resumed: bool = False) -> JobRun:
        from airflow_provider_konduktor._runtime.worker.job_run import JobRun, LaunchOptions

        return JobRun(self._options(LaunchOptions), self._task(context), resumed)
