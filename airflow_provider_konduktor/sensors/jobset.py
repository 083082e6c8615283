"""Wait for any JobSet, ours or not."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_konduktor.arguments import DEFAULT_CONN_ID, LogRanks, check_log_ranks, check_name
from airflow_provider_konduktor.exceptions import KonduktorError
from airflow_provider_konduktor.sigterm import WokenBySigterm

if TYPE_CHECKING:
    from airflow_provider_konduktor.jobs.outcome import Outcome


class JobSetSensor(WokenBySigterm, BaseSensorOperator):
    """Succeeds when the JobSet completes, and fails when it fails or is deleted. It stops nothing.

    It returns what `KonduktorLaunchOperator` does. In poke mode and when deferred it watches, so
    `poke_interval` matters only in reschedule mode, where each poke prints the lines that are new.

    Args:
        name: The JobSet's name. Templated.
        uid: Wait for that very JobSet, and fail if it is gone. Without it, wait for one to appear. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
        log_ranks: The ranks whose logs to stream, or "all". Ranks follow the order of the manifest.
        deferrable: Wait in the triggerer. By default, Airflow's `[operators] default_deferrable`.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")

    def __init__(
        self,
        *,
        name: str,
        uid: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        log_ranks: LogRanks = (),
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True
        self.name = name
        self.uid = uid
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace
        self.log_ranks = check_log_ranks(log_ranks)
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        from airflow_provider_konduktor.sensors import looks
        from airflow_provider_konduktor.triggers.jobset import deferral_timeout

        check_name(self.name)
        if self.deferrable and (trigger := looks.trigger_unless_over(self)):
            timeout = deferral_timeout(timedelta(seconds=self.timeout))
            self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)
        return super().execute(context)

    def poke(self, context: Context) -> PokeReturnValue:
        from airflow_provider_konduktor.sensors import looks

        outcome = looks.look(self, context)
        return PokeReturnValue(bool(outcome), outcome and self._conclude(context, outcome))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_provider_konduktor.jobs.outcome import Outcome

        return self._conclude(context, Outcome.from_json(event), resumed=True)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        from airflow_provider_konduktor.triggers.bookmark import discard_bookmark

        discard_bookmark(context["ti"])
        return super().resume_execution(next_method, next_kwargs, context)

    def _conclude(self, context: Context, outcome: "Outcome", resumed: bool = False) -> dict[str, Any]:
        from airflow_provider_konduktor.reporting import conclude

        try:
            return conclude(self.log, context, outcome, resumed)
        except KonduktorError as error:
            # Airflow skips on a failure only after a deferral, and the modes must agree.
            if self.soft_fail:
                raise AirflowSkipException(f"Skipped, as soft_fail asks: {error}") from None
            raise
