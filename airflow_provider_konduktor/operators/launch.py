"""Run a task file as a JobSet.

Airflow parses DAG files all day, so all that a run needs is imported when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, get_args

from airflow.sdk.exceptions import TaskDeferralError, TaskDeferralTimeout

from airflow_provider_konduktor._airflow import deferrals
from airflow_provider_konduktor._runtime.arguments import LogRanks, Seconds, check_log_ranks, check_seconds
from airflow_provider_konduktor.operators.base import SpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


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
    _serves = False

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
        from airflow_provider_konduktor._runtime.worker.job_run import task_job

        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning("With no deferral and no retries, a lost worker loses the job. Turn on either.")
        with task_job(self, context) as job:
            ref = job.submit_or_adopt()
            if not self.wait_for_completion:
                return self._hand_on(context, asdict(ref))
            if self.deferrable and not job.outcome:
                deferrals.record_deferral(context)
                self.defer(
                    trigger=job.hand_over(ref),
                    method_name="execute_complete",
                    timeout=self._time_left(context),
                )
            return self._hand_on(context, job.finish(job.outcome or job.follow(ref)))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from airflow_provider_konduktor._core.jobs.status.outcome import Outcome
        from airflow_provider_konduktor._runtime.worker.job_run import task_job

        with task_job(self, context, resumed=True) as job:
            return self._hand_on(context, job.finish(Outcome.from_json(event)))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor._runtime.triggerer.saved_position import delete_saved_position
        from airflow_provider_konduktor._runtime.worker.job_run import task_job

        if deferrals.another_try_deferred(context):
            return deferrals.start_new_try(self, context)
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except (TaskDeferralError, TaskDeferralTimeout) as error:
            with task_job(self, context, resumed=True) as job:
                return self._hand_on(context, job.finish(job.outcome_despite(error)))
        finally:
            delete_saved_position(context["ti"])

    def _hand_on(self, context: Context, summary: dict[str, Any]) -> Any:
        """The task's return value."""
        from airflow_provider_konduktor._runtime.reporting import publish

        return publish(self.log, context, summary)
