"""Serve a task file as a Deployment, and remove one.

Airflow parses DAG files all day, so all that a run needs is imported when it runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferralError, TaskDeferralTimeout

from airflow_provider_konduktor._airflow import deferrals
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID, check_name
from airflow_provider_konduktor.operators.base import SpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg


class KonduktorServeOperator(SpecOperator):
    """Roll out a task file that has `serving`, or a Deployment manifest, and wait for its new pods.

    A version that fails is rolled back. Runs that deploy one name take turns. See docs/serving.md.

    Args:
        spec: As for `KonduktorLaunchOperator`. So are `envs`, `overrides`, `secret_envs`,
            `konduktor_conn_id`, `namespace` and `storage_conn_id`.
        wait_for_completion: If false, return once the rollout has begun. The next run settles it.
        deferrable: Wait in the triggerer.
        startup_timeout: How long the rollout may go without another new pod getting ready.
        rollback: If false, a version that fails is left as it is, to be looked at.
        metadata: A small dict that is kept with the version, such as the model's score. Templated.
        only_if_better: Such as `{"accuracy": "higher"}`. Skip the task unless `metadata` beats what serves.
        take_over: Update a Deployment or Service of that name which is another DAG's, or not ours at all.
    """

    template_fields: Sequence[str] = ("spec", "envs", "overrides", "namespace", "metadata")
    template_fields_renderers = {"envs": "json", "overrides": "json", "metadata": "json"}  # noqa: RUF012
    _serves = True
    _rendered_by_us = (*SpecOperator._rendered_by_us, "metadata")

    def __init__(
        self,
        *,
        rollback: bool = True,
        metadata: Mapping[str, Any] | str | XComArg | None = None,
        only_if_better: Mapping[str, Literal["higher", "lower"]] | None = None,
        take_over: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        goals = {} if only_if_better is None else only_if_better
        if not (isinstance(goals, Mapping) and all(each in ("higher", "lower") for each in goals.values())):
            raise ValueError(
                f'only_if_better must give "higher" or "lower" for keys of metadata, not {only_if_better!r}.'
            )
        # Else it would show only once the model had been trained. A key may be a template.
        if isinstance(known := {} if metadata is None else metadata, Mapping) and "{" not in str([*known]):
            for key in goals.keys() - known.keys():
                raise ValueError(
                    f"only_if_better compares {key!r}, and metadata has only the keys {[*known]}."
                )
        self.rollback = rollback
        self.metadata = metadata
        self.only_if_better = only_if_better
        self.take_over = take_over

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.worker.rollout_run import task_rollout

        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning(
                "With no deferral and no retries, a lost worker rolls nothing back. Turn on either."
            )
        with task_rollout(self, context) as rollout:
            return rollout.deploy()

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.worker.rollout_run import task_rollout

        with task_rollout(self, context) as rollout:
            return rollout.resume(event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor._runtime.triggerer.saved_position import delete_saved_position
        from airflow_provider_konduktor._runtime.worker.rollout_run import task_rollout

        if deferrals.another_try_deferred(context):
            return deferrals.start_new_try(self, context)
        delete_saved_position(context["ti"])
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except (TaskDeferralError, TaskDeferralTimeout) as error:
            with task_rollout(self, context) as rollout:
                if returned := rollout.finish_if_served():
                    return returned
                if isinstance(error, TaskDeferralTimeout):
                    raise AirflowTaskTimeout(
                        f"execution_timeout ({self.execution_timeout}) has passed."
                    ) from None
                raise


class KonduktorServeDeleteOperator(BaseOperator):
    """Remove a server with its Service, autoscaler and Secrets, and end once its pods are gone.

    One that does not exist is no error, so it also suits a teardown.

    Args:
        name: The Deployment's name. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace")

    def __init__(
        self,
        *,
        name: str,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace

    def execute(self, context: Context) -> None:
        from airflow_provider_konduktor._core.serving.delete import delete_server
        from airflow_provider_konduktor._core.serving.outcome import RolloutRef
        from airflow_provider_konduktor._runtime.connection.session import open_session
        from airflow_provider_konduktor._runtime.connection.settings import load_settings

        name = check_name(self.name, "Deployment")
        with open_session(load_settings(self.konduktor_conn_id)) as session:
            ref = RolloutRef(name, session.namespace(self.namespace))
            if session.call(delete_server, ref):
                self.log.info("%s is deleted, and its pods are gone.", name)
            else:
                self.log.info("There is no Deployment %s/%s to delete.", ref.namespace, name)
