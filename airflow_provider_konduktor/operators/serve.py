"""Run a task file or a manifest as a Deployment, or delete such a Deployment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from airflow_provider_konduktor._runtime.arguments import (
    check_count,
    check_margins,
    check_name,
    check_watch_seconds,
)
from airflow_provider_konduktor.operators.base import DEFER_OR_RETRY, ClusterOperator, SpecOperator
from airflow_provider_konduktor.operators.rollout import RolloutOperator

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg

    from airflow_provider_konduktor._runtime.worker.rollout_run import RolloutRun


class KonduktorServeOperator(SpecOperator, RolloutOperator):
    """Roll out a task file that has `serving`, or a Deployment manifest, and watch its new pods.

    A version that fails is rolled back. If another run is rolling out the same name, this one waits for it.
    The arguments `envs`, `overrides`, `secret_envs`, `konduktor_conn_id`, `namespace` and `storage_conn_id`
    are those of `KonduktorLaunchOperator`. See docs/guides/serving.md and releases.md.

    Args:
        spec: The task file or manifest, in any form that `KonduktorLaunchOperator` takes.
        wait_for_completion: If false, return as soon as the rollout has started. The next run then keeps it
            or rolls it back.
        deferrable: If true, wait in the triggerer, and not on a worker.
        startup_timeout: How long the rollout may go without another new pod becoming ready.
        rollback: If false, a version that fails is left in place, so that you can inspect it.
        metadata: A small dict that is stored with the version, such as the model's score. Templated.
        only_if_better: Keys of `metadata` to compare with the running version's, such as
            `{"accuracy": "higher"}`. The task is skipped unless the new version is better.
        min_margin: The least gain that `only_if_better` counts: one number, or one for each key.
        compare_with: Fresh scores of the serving model, which `only_if_better` uses in place of the stored
            ones. Templated.
        watch_seconds: How long each new pod must stay ready. One that does not fails the version.
        canary: A percentage from 1 to 99. The new version then runs beside the stable one with that share of
            the requests, until `KonduktorPromoteOperator` or `KonduktorRollbackOperator` ends that.
        canary_replicas: The number of the canary's pods. By default it follows from `canary`.
        take_over: If true, update a Deployment or Service of this name even if another DAG or another tool
            created it.
    """

    template_fields: Sequence[str] = ("spec", "envs", "overrides", "namespace", "metadata", "compare_with")
    template_fields_renderers = {"envs": "json", "overrides": "json", "metadata": "json"}  # noqa: RUF012
    serves = True
    custom_fields = (*SpecOperator.custom_fields, "metadata", "compare_with")

    def __init__(
        self,
        *,
        rollback: bool = True,
        metadata: Mapping[str, Any] | str | XComArg | None = None,
        only_if_better: Mapping[str, Literal["higher", "lower"]] | None = None,
        min_margin: float | Mapping[str, float] = 0,
        compare_with: Mapping[str, Any] | str | XComArg | None = None,
        watch_seconds: float | timedelta = 60,
        canary: int | None = None,
        canary_replicas: int | None = None,
        take_over: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        goals = {} if only_if_better is None else only_if_better
        if not (isinstance(goals, Mapping) and all(goal in ("higher", "lower") for goal in goals.values())):
            raise ValueError(
                f'only_if_better must give "higher" or "lower" for keys of metadata, not {only_if_better!r}.'
            )
        # A missing key would otherwise be found only after the model has been trained. The keys cannot be
        # compared yet if the metadata comes from an XCom, or if a key is a template.
        values = {} if metadata is None else metadata
        keys = list(values) if isinstance(values, Mapping) else None
        if keys is not None and "{" not in str(keys) and (missing := goals.keys() - keys):
            key = missing.pop()
            raise ValueError(f"only_if_better compares {key!r}, and metadata has only the keys {keys}.")
        if compare_with is not None and not goals:
            raise ValueError("compare_with needs only_if_better, which says what to compare.")
        if canary is None and canary_replicas is not None:
            raise ValueError("canary_replicas needs canary, the percentage of the requests.")
        if canary is not None and not self.wait_for_completion:
            raise ValueError(
                "canary needs wait_for_completion=True, since the task gives the canary its traffic."
            )
        self.rollback = rollback
        self.min_margin = check_margins(min_margin, goals)
        self.compare_with = compare_with
        self.watch_seconds = check_watch_seconds(watch_seconds)
        self.canary = check_count("canary", canary, 99)
        self.canary_replicas = check_count("canary_replicas", canary_replicas, 1024)
        self.metadata = metadata
        self.only_if_better = only_if_better
        self.take_over = take_over

    def execute(self, context: Context) -> dict[str, Any]:
        if self.wait_for_completion and not (self.deferrable or self.retries):
            self.log.warning(f"If this worker is lost, nothing will roll back. {DEFER_OR_RETRY}")
        return super().execute(context)

    def _run(self, context: Context) -> RolloutRun:
        from airflow_provider_konduktor._runtime.worker.serve_run import ServeOptions, ServeRun

        return ServeRun(self._options(ServeOptions), self._task(context))


class KonduktorServeDeleteOperator(ClusterOperator):
    """Delete a server with its canary and all its other objects, and wait until its pods are gone.

    The task also succeeds if the server does not exist, so it can be used as a teardown.

    Args:
        name: The Deployment's name. Templated.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The Deployment's namespace. Defaults to the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace")

    def __init__(self, *, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = name

    def execute(self, context: Context) -> None:
        from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
        from airflow_provider_konduktor._runtime.connection import places
        from airflow_provider_konduktor._runtime.connection.clusters import Clusters
        from airflow_provider_konduktor._runtime.connection.session import Connector

        name = check_name(self.name, "Deployment")
        with Clusters(Connector.of(self.konduktor_conn_id)) as clusters:
            ref = JobRef(name, clusters.session().namespace(self.namespace))
            if places.delete(clusters, places.DEPLOYMENT, ref):
                self.log.info("%s is deleted, and its pods are gone.", name)
            else:
                self.log.info("There is no Deployment %s/%s to delete.", ref.namespace, name)
