"""What our sensors share: the same log and the same ending, whether they poke, reschedule or defer."""

from abc import abstractmethod
from datetime import timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferralError

from airflow_provider_konduktor._airflow import deferrals
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID, check_name
from airflow_provider_konduktor._runtime.sigterm import WokenBySigterm
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError
from airflow_provider_konduktor.links import Linked


class FollowingSensor(Linked, WokenBySigterm, BaseSensorOperator):
    """Its subclasses describe the arguments. An ending is passed on in the form of a trigger's event."""

    _kind: str

    def __init__(
        self,
        *,
        name: str,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True
        self.name = name
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace
        self.deferrable = deferrable

    @abstractmethod
    def _trigger_unless_over(self, context: Context) -> Any: ...

    @abstractmethod
    def _look(self, context: Context) -> dict[str, Any] | None: ...

    @abstractmethod
    def _report(self, context: Context, event: dict[str, Any], resumed: bool) -> dict[str, Any]: ...

    def execute(self, context: Context) -> Any:
        from airflow_provider_konduktor.triggers.base import deferral_timeout

        check_name(self.name, self._kind)
        if self.deferrable and (trigger := self._trigger_unless_over(context)):
            timeout = deferral_timeout(timedelta(seconds=self.timeout))
            deferrals.record_deferral(context)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)
        return super().execute(context)

    def poke(self, context: Context) -> PokeReturnValue:
        event = self._look(context)
        return PokeReturnValue(bool(event), event and self._conclude(context, event))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        return self._conclude(context, event, resumed=True)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor._runtime.triggerer.saved_position import delete_saved_position

        if deferrals.another_try_deferred(context):
            return deferrals.start_new_try(self, context)
        delete_saved_position(context["ti"])
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except AirflowSkipException as skip:
            # After a deferral, Airflow's soft_fail skips on any error. A poke would have failed on these.
            if isinstance(cause := skip.__cause__, ClusterError | TaskDeferralError) and not self.never_fail:
                raise cause from None
            raise

    def _conclude(self, context: Context, event: dict[str, Any], resumed: bool = False) -> dict[str, Any]:
        try:
            return self._report(context, event, resumed)
        except KonduktorError as error:
            # Airflow skips on a failure only after a deferral, and the modes must agree.
            if self.soft_fail and not isinstance(error, ClusterError):
                raise AirflowSkipException(f"Skipped, as soft_fail asks: {error}") from None
            raise
