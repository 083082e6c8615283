"""Look after the cluster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_provider_konduktor.arguments import DEFAULT_CONN_ID

if TYPE_CHECKING:
    from airflow.sdk import Context


class KonduktorCleanupOperator(BaseOperator):
    """Stop this Airflow's jobs whose tasks have ended, and remove objects that a crash left with no owner.

    It needs `[konduktor] installation_id`. It returns the names under `stopped` and `removed`.

    Args:
        dry_run: Say and return what would be done, and change nothing.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("namespace",)

    def __init__(
        self,
        *,
        dry_run: bool = False,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(dry_run, bool):
            raise ValueError(f"dry_run must be True or False, not {dry_run!r}.")
        self.multiple_outputs = True
        # Not under its own name, which is a method of every operator.
        self.changes_nothing = dry_run
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace

    def execute(self, context: Context) -> dict[str, list[str]]:
        from airflow_provider_konduktor.operators.cleanup import clean_up

        return clean_up(self.konduktor_conn_id, self.namespace, self.changes_nothing, self.log)
