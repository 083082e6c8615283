"""Where on the worker a task's files are, and may be."""

from pathlib import Path

from airflow.sdk import BaseOperator, Context
from airflow.sdk.configuration import conf


def dag_folder(operator: BaseOperator) -> Path:
    dag = operator.get_dag()
    return Path(dag.folder).absolute() if dag else Path.cwd()


def allowed_paths(operator: BaseOperator, context: Context) -> list[Path]:
    """A run's conf can choose a path, and must not be able to send out the worker's own files."""
    # Under dag.test() there is no bundle.
    bundle, folder = getattr(context["ti"], "bundle_instance", None), dag_folder(operator).resolve()
    roots = [folder, Path(bundle.path if bundle else conf.get("core", "dags_folder") or folder)]
    repository = [path for path in (folder, *folder.parents) if (path / ".git").exists()][:1]
    allowed = conf.get("konduktor", "allowed_paths", fallback="") or ""
    return (
        roots + repository + [Path(path.strip()).expanduser() for path in allowed.split(",") if path.strip()]
    )
