"""Keep a Secret that jobs can name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from airflow.sdk import BaseOperator

from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID

if TYPE_CHECKING:
    from airflow.sdk import Context

SecretKind = Literal["env", "default", "git-ssh"]


class KonduktorSecretOperator(BaseOperator):
    """Write keys of a Secret, which a task file then names under `secrets`. Returns its name and namespace.

    Other keys stay as they are, so many tasks can write one Secret at once.

    Args:
        name: The Secret's. Templated.
        data: For each key, where its value is kept: `"variable:hf_token"`, `"connection:db.password"`, or
            `"file:path"`, relative to the DAG file. None removes the key.
        kind: What a job gets. "env" gives a variable for each key, and "default" a file. There, the key
            `payload.zip` may be a folder. "git-ssh" gives git the key `gitkey`.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace")

    def __init__(
        self,
        *,
        name: str,
        data: Mapping[str, str | None],
        kind: SecretKind = "env",
        konduktor_conn_id: str | None = DEFAULT_CONN_ID,
        namespace: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if kind not in (kinds := get_args(SecretKind)):
            raise ValueError(f"kind must be one of {', '.join(kinds)}, not {kind!r}.")
        self.multiple_outputs = True
        self.name = name
        self.data = data
        self.kind = kind
        self.konduktor_conn_id = konduktor_conn_id
        self.namespace = namespace

    def execute(self, context: Context) -> dict[str, str]:
        from airflow_provider_konduktor._runtime.admin.shared_secrets import write

        return write(self, context)

    def dry_run(self) -> None:
        """Check `data` and read its files. It fetches no value, and needs no cluster."""
        from airflow_provider_konduktor._runtime.admin.shared_secrets import values_of

        self.log.info("It would write %s.", ", ".join(values_of(self, None, lambda *_: "")))
