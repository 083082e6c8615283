"""Create or update a Kubernetes Secret for jobs to use."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from airflow.sdk import Context

from airflow_provider_konduktor._runtime.arguments import check_choice
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor.operators.base import ReportingOperator

SecretKind = Literal["env", "default", "git-ssh"]


class KonduktorSecretOperator(ReportingOperator):
    """Write keys to a Kubernetes Secret, which a task file can then list under `secrets`.

    The Secret is created if it does not exist. Its other keys stay as they are, so many tasks can write to
    one Secret at once. The task returns the Secret's name and namespace.

    Args:
        name: The Secret's name. Templated.
        data: For each key, where its value is stored: `"variable:hf_token"`, `"connection:db.password"`, or
            `"file:path"`, relative to the DAG file. None removes the key.
        kind: How a job receives the Secret. With "env", each key is an environment variable. With "default",
            each key is a file, and you may give a folder as the key `payload.zip`. With "git-ssh", git uses
            the key `gitkey` as its SSH key.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The Secret's namespace. Defaults to the connection's. Templated.
    """

    template_fields: Sequence[str] = ("name", "namespace")

    def __init__(
        self, *, name: str, data: Mapping[str, str | None], kind: SecretKind = "env", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.name = name
        self.data = data
        self.kind = check_choice("kind", kind, SecretKind)

    def execute(self, context: Context) -> dict[str, str]:
        from airflow_provider_konduktor._runtime.admin.shared_secrets import SecretOptions, write

        return write(copy_options(SecretOptions, self, dag=self.get_dag()), self._task(context))

    def dry_run(self) -> None:
        """Validate `data` and read its files, without fetching any secret value or using a cluster."""
        from airflow_provider_konduktor._runtime.admin.shared_secrets import SecretOptions, read_values

        options = copy_options(SecretOptions, self, dag=self.get_dag())
        self.log.info("It would write %s.", ", ".join(read_values(options, None, lambda *_: "")))
