"""What the operators that take a spec share. All that a run needs is imported when it runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator

from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID, Seconds, check_seconds
from airflow_provider_konduktor._runtime.sigterm import WokenBySigterm
from airflow_provider_konduktor.links import Linked

if TYPE_CHECKING:
    from airflow.sdk import Context, XComArg
    from airflow.sdk.definitions._internal.templater import LiteralValue
    from jinja2 import Environment

    from airflow_provider_konduktor._core.spec.function import Call
    from airflow_provider_konduktor._core.spec.source import Spec
    from airflow_provider_konduktor._runtime.prepare.xcom_pulls import Pulls


class SpecOperator(Linked, WokenBySigterm, BaseOperator):
    """Its subclasses describe the arguments."""

    _serves: ClassVar[bool]
    # With spec first.
    _rendered_by_us: ClassVar[tuple[str, ...]] = ("spec", "envs", "overrides", "namespace")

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
        startup_timeout: Seconds = 3600,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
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
        self.startup_timeout = check_seconds("startup_timeout", startup_timeout)
        self._rendering_error: Exception | None = None

    @cached_property
    def _pulls(self) -> Pulls:
        from airflow_provider_konduktor._runtime.prepare.xcom_pulls import Pulls

        return Pulls()

    def _call(self, context: Mapping[str, Any]) -> Call | None:
        """The function that its job runs, if it is a decorator's."""
        return None

    def _time_left(self, context: Context) -> timedelta | None:
        """Airflow does not apply execution_timeout to a deferral. Its scheduler does apply this."""
        from airflow_provider_konduktor.triggers.base import deferral_timeout

        if not (limit := self.execution_timeout):
            return None
        return deferral_timeout(context["ti"].start_date + limit - datetime.now(UTC))

    def dry_run(self, context: Mapping[str, Any] | None = None) -> None:
        """Check the task, and print the objects that a run would create. It needs no cluster.

        Args:
            context: Names for Jinja, over the task's `params`. Whatever only a run knows, such as
                `run_id` or an XCom, is shown as a placeholder.
        """
        from airflow_provider_konduktor._runtime.prepare.dry_run import preview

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
        from airflow_provider_konduktor._runtime.prepare.plan import render_arguments

        if parent is self:
            template_fields = [name for name in template_fields if name not in self._rendered_by_us]
            try:
                render_arguments(self, context, seen_oids)
            except Exception as error:
                # It matters only when a job is created. One that runs must still be followed to its end.
                self._rendering_error = error
        super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)
