"""The sensors' base class makes them log and end in the same way whether they poke, reschedule or defer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue, conf
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferralError

from airflow_provider_konduktor._runtime.arguments import check_name
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError
from airflow_provider_konduktor.operators.base import FollowingOperator

if TYPE_CHECKING:
    from airflow_provider_konduktor._runtime.worker.sensor_poke import Poke


class FollowingSensor(FollowingOperator, BaseSensorOperator):
    """A sensor that waits for a named object of the kind `_kind`.

    Its subclasses describe the arguments.
    """

    template_fields: Sequence[str] = ("name", "namespace")
    _kind: ClassVar[str]

    def __init__(
        self,
        *,
        name: str,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.deferrable = deferrable

    @abstractmethod
    def _defer_unless_finished(self, context: Context, timeout: timedelta) -> None: ...

    @abstractmethod
    def _follow(self, poke: Any) -> Any:
        """Return the outcome, or None if the poke ends first."""

    @abstractmethod
    def _report(self, context: Context, event: dict[str, Any], resumed: bool) -> dict[str, Any]:
        """Return the task's value for an outcome in the form of a trigger's event, or raise its error."""

    def execute(self, context: Context) -> Any:
        check_name(self.name, self._kind)
        if self.deferrable:
            self._defer_unless_finished(context, timedelta(seconds=self.timeout))
        return super().execute(context)

    def poke(self, context: Context) -> PokeReturnValue:
        with self._poking(context) as poke:
            outcome = self._follow(poke)
        return PokeReturnValue(bool(outcome), outcome and self._report_or_skip(context, outcome.to_json()))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        return self._report_or_skip(context, event, resumed=True)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except AirflowSkipException as skip:
            # After a deferral, Airflow's soft_fail skips the task on any error. These errors would have
            # failed a poke, so they must fail the task here too.
            if isinstance(skip.__cause__, ClusterError | TaskDeferralError) and not self.never_fail:
                raise skip.__cause__ from None
            raise

    def _poking(self, context: Context) -> AbstractContextManager[Poke]:
        from airflow_provider_konduktor._runtime.worker.sensor_poke import SensorOptions, poking

        return poking(copy_options(SensorOptions, self, kind=self._kind), self._task(context))

    def _report_or_skip(
        self, context: Context, event: dict[str, Any], resumed: bool = False
    ) -> dict[str, Any]:
        try:
            return self._report(context, event, resumed)
        except KonduktorError as error:
            # Airflow applies soft_fail to this error only after a deferral, but all modes must agree.
            if self.soft_fail and not isinstance(error, ClusterError):
                raise AirflowSkipException(f"Skipped, as soft_fail asks: {error}") from None
            raise
