"""Keep a Secret that jobs can name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor.operators.base import ClusterOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

SecretKind = Literal["env", "default", "git-ssh"]


class KonduktorSecretOperator(ClusterOperator):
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
        self, *, name: str, data: Mapping[str, str | None], kind: SecretKind = "env", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if kind not in (kinds := get_args(SecretKind)):
            raise ValueError(f"kind must be one of {', '.join(kinds)}, not {kind!r}.")
        self.multiple_outputs = True
        self.name = name
        self.data = data
        self.kind = kind

    def execute(self, context: Context) -> dict[str, str]:
        from airflow_provider_konduktor._runtime.admin.shared_secrets import SecretOptions, write

        return write(copy_options(SecretOptions, self, dag=self.get_dag()), self._task(context))

    def dry_run(self) -> None:
        """Check `data` and read its files. It fetches no value, and needs no cluster."""
        from airflow_provider_konduktor._runtime.admin.shared_secrets import SecretOptions, values_of

        options = copy_options(SecretOptions, self, dag=self.get_dag())
        self.log.info("It would write %s.", ", ".join(values_of(options, None, lambda *_: "")))
