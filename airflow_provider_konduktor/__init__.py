"""Train models on Kubernetes from Apache Airflow.

Airflow imports this package whenever it looks for providers, so each name loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_konduktor.exceptions import (
        ClusterError,
        JobDisrupted,
        JobFailed,
        JobTimeout,
        KonduktorError,
        OOMKilled,
        QueueTimeout,
        ResultError,
        SpecError,
        StartupError,
    )
    from airflow_provider_konduktor.hooks.konduktor import KonduktorHook
    from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator
    from airflow_provider_konduktor.rendering import render
    from airflow_provider_konduktor.sensors.jobset import JobSetSensor
    from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

__all__ = [
    "ClusterError",
    "JobDisrupted",
    "JobFailed",
    "JobSetSensor",
    "JobSetTrigger",
    "JobTimeout",
    "KonduktorError",
    "KonduktorHook",
    "KonduktorLaunchOperator",
    "OOMKilled",
    "QueueTimeout",
    "ResultError",
    "SpecError",
    "StartupError",
    "render",
]

_MODULES = {
    "JobSetSensor": "sensors.jobset",
    "JobSetTrigger": "triggers.jobset",
    "KonduktorHook": "hooks.konduktor",
    "KonduktorLaunchOperator": "operators.launch",
    "render": "rendering",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'exceptions')}"), name)
