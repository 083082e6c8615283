"""Serve a task file or a manifest as a Deployment, and remove one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow_provider_konduktor._runtime.arguments import check_name
from airflow_provider_konduktor.operators.base import DEFER_OR_RETRY, ClusterOperator, SpecOperator

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg

    from airflow_provider_konduktor._runtime.worker.rollout_run import PendingWait, RolloutRun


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
    serves = True
    custom_fields = (*SpecOperator.custom_fields, "metadata")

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
        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning(f"If this worker is lost, nothing will roll back. {DEFER_OR_RETRY}")
        with self._run(context) as run:
            return self._return_or_defer(context, run.deploy())

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        with self._run(context) as run:
            return self._return_or_defer(context, run.resume(event))

    def _after_failed_deferral(self, context: Context, error: Exception) -> dict[str, Any]:
        with self._run(context) as run:
            return run.finish_despite(error)

    def _run(self, context: Context) -> RolloutRun:
        from airflow_provider_konduktor._runtime.worker.rollout_run import RolloutRun, ServeOptions

        return RolloutRun(self._options(ServeOptions), self._task(context))

    def _return_or_defer(self, context: Context, result: dict[str, Any] | PendingWait) -> dict[str, Any]:
        from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger

        if isinstance(result, dict):
            return result
        trigger = DeploymentTrigger(
            result.ref.name,
            result.ref.namespace,
            self.konduktor_conn_id,
            rollout=result.ref.rollout,
            owns_rollout=result.is_own,
            until_gone=result.ref.rollout is None,
        )
        return self._defer_to(trigger, context, self._time_left(context), result.position)


class KonduktorServeDeleteOperator(ClusterOperator):
    """Remove a server with its Service, autoscaler and Secrets, and end once its pods are gone.

    One that does not exist is no error, so it also suits a teardown.

    Args:
        name: The Deployment's name. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace")

    def __init__(self, *, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name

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
