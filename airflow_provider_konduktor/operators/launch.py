"""Run a task file as a JobSet.

Airflow parses DAG files all day, so all that a run needs is imported when it runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal, get_args

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import TaskDeferralError, TaskDeferralTimeout

from airflow_provider_konduktor.arguments import (
    DEFAULT_CONN_ID,
    LogRanks,
    Seconds,
    check_log_ranks,
    check_seconds,
)
from airflow_provider_konduktor.operators.pulls import Pulls
from airflow_provider_konduktor.sigterm import WokenBySigterm

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg
    from airflow.sdk.definitions._internal.templater import LiteralValue
    from jinja2 import Environment

    from airflow_provider_konduktor.spec.source import Spec

OnFinishAction = Literal["delete_succeeded", "keep", "delete"]


class KonduktorLaunchOperator(WokenBySigterm, BaseOperator):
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

    def __init__(
        self,
        *,
        spec: Spec | LiteralValue | XComArg,
        envs: Mapping[str, Any] | str | XComArg | None = None,
        overrides: Mapping[str, Any] | str | XComArg | None = None,
        secret_envs: Mapping[str, str] | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        storage_conn_id: str | None = None,
        wait_for_completion: bool = True,
        deferrable: bool = True,
        queue_timeout: Seconds = None,
        startup_timeout: Seconds = 3600,
        log_ranks: LogRanks = (0,),
        on_finish_action: OnFinishAction = "delete_succeeded",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if on_finish_action not in (actions := get_args(OnFinishAction)):
            raise ValueError(
                f"on_finish_action must be one of {', '.join(actions)}, not {on_finish_action!r}."
            )
        self.multiple_outputs = True
        self.spec = spec
        self.envs = envs
        self.overrides = overrides
        self.secret_envs = secret_envs
        self.storage_conn_id = storage_conn_id
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace
        self.wait_for_completion = wait_for_completion
        self.deferrable = deferrable
        self.queue_timeout = check_seconds("queue_timeout", queue_timeout)
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)
        self.log_ranks = check_log_ranks(log_ranks)
        self.on_finish_action = on_finish_action
        self._rendering_error: Exception | None = None
        self._pulls = Pulls()

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor.operators.task_job import task_job

        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning("With no deferral and no retries, a lost worker loses the job. Turn on either.")
        with task_job(self, context) as job:
            ref = job.submit_or_adopt()
            if not self.wait_for_completion:
                return asdict(ref)
            if self.deferrable and not job.outcome:
                self.defer(
                    trigger=job.hand_over(ref), method_name="execute_complete", timeout=job.time_left()
                )
            return job.finish(job.outcome or job.follow(ref))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_provider_konduktor.jobs.outcome import Outcome
        from airflow_provider_konduktor.operators.task_job import task_job

        with task_job(self, context, resumed=True) as job:
            return job.finish(Outcome.from_json(event))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor.operators.task_job import task_job
        from airflow_provider_konduktor.triggers.bookmark import discard_bookmark

        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except (TaskDeferralError, TaskDeferralTimeout) as error:
            with task_job(self, context, resumed=True) as job:
                return job.finish(job.outcome_despite(error))
        finally:
            discard_bookmark(context["ti"])

    def dry_run(self, context: Mapping[str, Any] | None = None) -> None:
        """Check the task, and print the objects that a run would create. It needs no cluster.

        Args:
            context: Names for Jinja, over the task's `params`. Whatever only a run knows, such as
                `run_id` or an XCom, is shown as a placeholder.
        """
        from airflow_provider_konduktor.operators.preview import preview

        print(preview(self, context or {}))  # noqa: T201

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: Environment,
        seen_oids: set[int],
    ) -> None:
        # Not render_template_fields, which a mapped task bypasses.
        from airflow_provider_konduktor.operators.planning import RENDERED_BY_US, render_arguments

        if parent is self:
            template_fields = [name for name in template_fields if name not in RENDERED_BY_US]
            try:
                render_arguments(self, context, seen_oids)
            except Exception as error:
                # It matters only when a job is created. One that runs must still be followed to its end.
                self._rendering_error = error
        super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
