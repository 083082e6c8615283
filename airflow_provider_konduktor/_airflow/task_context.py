"""Give a running task what it needs from Airflow beyond the documented keys of its context."""

from pathlib import Path
from typing import Any

from airflow.sdk import Asset, Context
from airflow.sdk.definitions.asset import AssetRef
from airflow.sdk.execution_time.context import context_to_airflow_vars
from airflow.sdk.observability import stats

__all__ = ["airflow_variables", "asset_outlets", "bundle_path", "stats"]


def airflow_variables(context: Context) -> dict[str, str]:
    """Return the AIRFLOW_CTX_* variables that Airflow's own operators give to a process."""
    return context_to_airflow_vars(context, in_env_var_format=True)


def bundle_path(context: Context) -> Path | None:
    """Return the folder of the task's DAG bundle, or None under `dag.test()`, which has no bundle."""
    bundle = getattr(context["ti"], "bundle_instance", None)
    return Path(bundle.path) if bundle else None


def asset_outlets(context: Context) -> list[Any]:
    """Return the task's outlets that get an asset event when it succeeds."""
    return [outlet for outlet in context["task"].outlets if isinstance(outlet, Asset | AssetRef)]
