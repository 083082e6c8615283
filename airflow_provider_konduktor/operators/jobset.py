"""Suspend, resume or delete any JobSet, ours or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_provider_konduktor.arguments import DEFAULT_CONN_ID, check_name

if TYPE_CHECKING:
    from airflow.sdk import Context


class _JobSetOperator(BaseOperator):
    """Does to one JobSet what the hook's verb of that name does.

    Args:
        name: The JobSet's name. Templated.
        uid: Mean that very JobSet, and not a later one of the same name. Templated.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "uid", "namespace")
    _verb: str

    def __init__(
        self,
        *,
        name: str,
        uid: str | None = None,
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.uid = uid
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace

    def execute(self, context: Context) -> None:
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        verb = getattr(KonduktorHook(self.konduktor_conn_id), self._verb)
        verb(check_name(self.name), namespace=self.namespace, uid=self.uid)


class JobSetSuspendOperator(_JobSetOperator):
    """Suspend a JobSet, and end once its pods have stopped. Under Kueue it also gives back its quota."""

    _verb = "suspend"


class JobSetResumeOperator(_JobSetOperator):
    """Let a suspended JobSet run again. Under Kueue it goes back into its queue."""

    _verb = "resume"


class JobSetDeleteOperator(_JobSetOperator):
    """Delete a JobSet, and end once its pods are gone. One that does not exist is no error."""

    _verb = "delete"
