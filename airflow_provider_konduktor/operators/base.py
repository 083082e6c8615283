"""These are the base classes of the operators and the sensors.

Airflow parses DAG files all day, so whatever only a run needs is imported inside the method that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.exceptions import TaskDeferralError, TaskDeferralTimeout, TaskDeferred

from airflow_provider_konduktor._airflow.templating import CustomRendering, LiteralValue
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID, Seconds, check_seconds
from airflow_provider_konduktor.links import GrafanaLink, KonduktorLink

if TYPE_CHECKING:
    from airflow_provider_konduktor._core.monitor.events import LogPosition
    from airflow_provider_konduktor._core.spec.function import FunctionCall
    from airflow_provider_konduktor._core.spec.source import Spec
    from airflow_provider_konduktor._runtime.options import T
    from airflow_provider_konduktor._runtime.prepare.options import SpecOptions
    from airflow_provider_konduktor._runtime.prepare.xcom_pulls import Pulls
    from airflow_provider_konduktor._runtime.task import TaskHandle
    from airflow_provider_konduktor.triggers.base import FollowingTrigger

DEFER_OR_RETRY = "Set deferrable=True, or retries to 1 or more."


class ClusterOperator(BaseOperator):
    """An operator that works in one namespace of the cluster that a connection names."""

    template_fields: Sequence[str] = ("namespace",)
    _got_sigterm = False
    _interrupt: Callable[[], None] | None = None

    def __init__(
        self, *, konduktor_conn_id: str | None = DEFAULT_CONN_ID, namespace: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace

    @cached_property
    def link_urls(self) -> dict[str, str]:
        return {}

    def on_kill(self) -> None:
        """Interrupt the task's wait.

        This runs in a signal handler, so it must not call Airflow.
        """
        self._got_sigterm = True
        if interrupt := self._interrupt:
            interrupt()

    @contextmanager
    def _on_sigterm(self, interrupt: Callable[[], None]) -> Iterator[None]:
        self._interrupt = interrupt
        try:
            if self._got_sigterm:
                interrupt()
            yield
        finally:
            self._interrupt = None

    def _task(self, context: Context) -> TaskHandle:
        from airflow_provider_konduktor._runtime.task import TaskHandle

        return TaskHandle(context, self.log, self.konduktor_conn_id, self._on_sigterm, self.link_urls)


class ReportingOperator(ClusterOperator):
    """An operator that returns a dict, each key of which becomes an XCom."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True


class FollowingOperator(ReportingOperator):
    """An operator or a sensor that follows a JobSet or a Deployment, links to it, and can defer."""

    operator_extra_links = (KonduktorLink(), GrafanaLink())

    def _defer_to(
        self,
        trigger: FollowingTrigger,
        context: Context,
        timeout: timedelta | None,
        position: LogPosition | None = None,
    ) -> NoReturn:
        """Defer until `trigger` fires, and have it print the job's log from `position` on."""
        from airflow_provider_konduktor._airflow import deferrals
        from airflow_provider_konduktor._core.timings import timings

        trigger.min_seconds = timings.min_deferral
        trigger.begin_wait(context["ti"], position)
        deferrals.record_deferral(context)
        if timeout is not None:  # A timeout also resumes the task, so the same minimum applies.
            timeout = max(timeout, timedelta(seconds=timings.min_deferral))
        self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor._airflow import deferrals
        from airflow_provider_konduktor.triggers.base import FollowingTrigger

        if deferrals.another_try_deferred(context):
            return deferrals.start_new_try(self, context)
        has_deferred_again = False
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except (TaskDeferralError, TaskDeferralTimeout) as error:
            return self._after_failed_deferral(context, error)
        except TaskDeferred:
            has_deferred_again = True
            raise
        finally:
            if not has_deferred_again:
                FollowingTrigger.end_wait(context["ti"])

    def _after_failed_deferral(self, context: Context, error: Exception) -> Any:
        """Return the task's value, or raise, after its trigger has crashed or timed out."""
        raise error

    def _time_left(self, context: Context) -> timedelta | None:
        """Return what is left of execution_timeout, which Airflow does not apply to a deferral by itself."""
        if not self.execution_timeout:
            return None
        left: timedelta = context["ti"].start_date + self.execution_timeout - datetime.now(UTC)
        return left


class SpecOperator(FollowingOperator, CustomRendering):
    """An operator that takes a task file or a manifest.

    Its subclasses describe the arguments.
    """

    serves: ClassVar[bool]
    custom_fields: ClassVar[tuple[str, ...]] = ("spec", "envs", "overrides", "namespace")

    def __init__(
        self,
        *,
        spec: Spec | LiteralValue | XComArg,
        envs: Mapping[str, Any] | str | XComArg | None = None,
        overrides: Mapping[str, Any] | str | XComArg | None = None,
        secret_envs: Mapping[str, str] | None = None,
        storage_conn_id: str | None = None,
        wait_for_completion: bool = True,
        deferrable: bool = True,
        startup_timeout: Seconds = 3600,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.spec = spec
        self.envs = envs
        self.overrides = overrides
        self.secret_envs = secret_envs
        self.storage_conn_id = storage_conn_id
        self.wait_for_completion = wait_for_completion
        self.deferrable = deferrable
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)

    def dry_run(self, context: Mapping[str, Any] | None = None) -> None:
        """Validate the task, and print the objects that a run would create, without using a cluster.

        Args:
            context: Values for Jinja, which take precedence over the task's `params`. A value that only a
                run knows, such as `run_id` or an XCom, is shown as a placeholder.
        """
        from airflow_provider_konduktor._runtime.prepare.dry_run import preview

        print(preview(self.spec_options(), {"task": self, **(context or {})}))  # noqa: T201

    def spec_options(self) -> SpecOptions:
        from airflow_provider_konduktor._runtime.prepare.options import SpecOptions

        return self._options(SpecOptions)

    def _options(self, kind: type[T]) -> T:
        from airflow_provider_konduktor._runtime.options import copy_options

        arguments = [getattr(self, name, ()) for name in ("op_args", "op_kwargs")]
        return copy_options(
            kind,
            self,
            dag=self.get_dag(),
            pulls=self._pulls,
            pack_call=self._pack_call,
            function_arguments=arguments,
        )

    @cached_property
    def _pulls(self) -> Pulls:
        from airflow_provider_konduktor._runtime.prepare.xcom_pulls import Pulls

        return Pulls()

    def _pack_call(self, context: Mapping[str, Any]) -> FunctionCall | None:
        """Return the function that the job runs, which only a task of `@task.konduktor` has."""
        return None

    def _render_custom_fields(self, context: Context, from_xcom: Collection[str]) -> None:
        from airflow_provider_konduktor._runtime.prepare.plan import render_arguments

        values = {name: getattr(self, name) for name in self.custom_fields}
        try:
            render_arguments(values, from_xcom, self.spec_options(), context)
        finally:
            for name, value in values.items():
                setattr(self, name, value)
