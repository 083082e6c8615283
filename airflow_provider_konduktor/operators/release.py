"""Promote a server's canary, or go back to an earlier version."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor._runtime.arguments import Seconds, check_seconds, check_watch_seconds
from airflow_provider_konduktor.operators.rollout import RolloutOperator
from airflow_provider_konduktor.operators.serve import KonduktorServeOperator

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg

    from airflow_provider_konduktor._runtime.worker.rollout_run import RolloutRun


class _ReleaseOperator(RolloutOperator):
    def __init__(
        self, *, name: str | XComArg, deferrable: bool = True, startup_timeout: Seconds = 3600, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.deferrable = deferrable
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)

    @property
    def follows_serve_task(self) -> bool:
        """Return whether a serve task is upstream. The task then acts only on what its own run released."""
        upstream = self.get_flat_relatives(upstream=True) if self.get_dag() else ()
        return any(issubclass(task.operator_class, KonduktorServeOperator) for task in upstream)


class KonduktorPromoteOperator(_ReleaseOperator):
    """Roll a canary's version out to the whole server, and then remove the canary.

    Downstream of a `KonduktorServeOperator`, the task promotes only the canary of its own DAG run. It returns
    the same keys as that operator. See docs/guides/releases.md.

    Args:
        name: The server's name. Templated.
        canary: The `canary` that the serve task returned, for a promotion in another DAG. The task then
            fails if another canary has replaced that one. Templated.
        watch_seconds: How long each new pod must stay ready. One that does not fails the promotion.
        deferrable: If true, wait in the triggerer, and not on a worker.
        startup_timeout: How long the rollout may go without another new pod becoming ready.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The server's namespace. Defaults to the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace", "canary")

    def __init__(
        self, *, canary: str | XComArg | None = None, watch_seconds: float | timedelta = 60, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.canary = canary
        # After rendering, the None of a serve task that needed no canary looks like the default.
        self.names_canary = canary is not None
        self.watch_seconds = check_watch_seconds(watch_seconds)

    def _run(self, context: Context) -> RolloutRun:
        from airflow_provider_konduktor._runtime.options import copy_options
        from airflow_provider_konduktor._runtime.worker.release_runs import PromoteOptions, PromoteRun

        return PromoteRun(copy_options(PromoteOptions, self), self._task(context))


class KonduktorRollbackOperator(_ReleaseOperator):
    """Undo a server's latest release: abort its canary, end its rollout, or go back one version.

    The task may be in any DAG, and the server keeps its owner. Downstream of a `KonduktorServeOperator`, it
    undoes only what its own DAG run released. It returns the same keys as that operator. See
    docs/guides/releases.md.

    Args:
        name: The server's name. Templated.
        to: The revision to go to, as `airflow konduktor serve history` lists it. Templated.
        canary_only: If true, only abort a canary that has not been promoted. That is the default for a
            teardown task.
        deferrable: If true, wait in the triggerer, and not on a worker.
        startup_timeout: How long the rollout may go without another restored pod becoming ready.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The server's namespace. Defaults to the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace", "to")

    def __init__(
        self, *, to: int | str | XComArg | None = None, canary_only: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if canary_only and to is not None:
            raise ValueError("Give to, or canary_only=True, and not both.")
        self.to = to
        self.canary_only = canary_only

    def _run(self, context: Context) -> RolloutRun:
        from airflow_provider_konduktor._runtime.options import copy_options
        from airflow_provider_konduktor._runtime.worker.release_runs import RollbackOptions, RollbackRun

        # A teardown runs after a promotion too, and must not undo that.
        canary_only = self.is_teardown if self.canary_only is None else self.canary_only
        return RollbackRun(copy_options(RollbackOptions, self, canary_only=canary_only), self._task(context))
