"""Decide which folders on the worker a task's local files may come from."""

from pathlib import Path

from airflow.sdk import DAG, Context, conf

from airflow_provider_konduktor._airflow.task_context import bundle_path


def dag_folder(dag: DAG | None) -> Path:
    return Path(dag.folder).absolute() if dag else Path.cwd()


def allowed_paths(dag: DAG | None, context: Context) -> list[Path]:
    """Return the folders whose files a task may upload.

    A run's conf can choose a path, and must not be able to send out the worker's own files.
    """
    folder = dag_folder(dag).resolve()
    roots = [folder, bundle_path(context) or Path(conf.get("core", "dags_folder") or folder)]
    repository = [path for path in (folder, *folder.parents) if (path / ".git").exists()][:1]
    names = (conf.get("konduktor", "allowed_paths", fallback="") or "").split(",")
    return roots + repository + [Path(name.strip()).expanduser() for name in names if name.strip()]
