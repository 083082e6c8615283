"""Train and serve models on Kubernetes from Apache Airflow.

Airflow imports this package whenever it looks for providers, so each public name is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_konduktor._runtime.prepare.render import render
    from airflow_provider_konduktor._runtime.worker.finished_jobs import finished_jobs
    from airflow_provider_konduktor.exceptions import (
        ClusterError,
        JobDisrupted,
        JobFailed,
        JobStalled,
        JobTimeout,
        KonduktorError,
        OOMKilled,
        OutputsNotSaved,
        QueueTimeout,
        ResultError,
        RolloutFailed,
        SecretError,
        SpecError,
        StartupError,
        StorageError,
    )
    from airflow_provider_konduktor.hooks.konduktor import KonduktorHook
    from airflow_provider_konduktor.hooks.storage import KonduktorStorageHook
    from airflow_provider_konduktor.operators.cluster import (
        GpuLabelOperator,
        KonduktorCheckOperator,
        KonduktorCleanupOperator,
        NodeHealthOperator,
    )
    from airflow_provider_konduktor.operators.jobset import (
        JobSetDeleteOperator,
        JobSetLogsOperator,
        JobSetResumeOperator,
        JobSetSuspendOperator,
    )
    from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator
    from airflow_provider_konduktor.operators.secret import KonduktorSecretOperator
    from airflow_provider_konduktor.operators.serve import (
        KonduktorServeDeleteOperator,
        KonduktorServeOperator,
    )
    from airflow_provider_konduktor.pipeline import konduktor_pipeline
    from airflow_provider_konduktor.sensors.deployment import DeploymentSensor
    from airflow_provider_konduktor.sensors.jobset import JobSetSensor
    from airflow_provider_konduktor.triggers.finished import JobSetFinishedTrigger
    from airflow_provider_konduktor.triggers.jobset import JobSetTrigger

__all__ = [
    "ClusterError",
    "DeploymentSensor",
    "GpuLabelOperator",
    "JobDisrupted",
    "JobFailed",
    "JobSetDeleteOperator",
    "JobSetFinishedTrigger",
    "JobSetLogsOperator",
    "JobSetResumeOperator",
    "JobSetSensor",
    "JobSetSuspendOperator",
    "JobSetTrigger",
    "JobStalled",
    "JobTimeout",
    "KonduktorCheckOperator",
    "KonduktorCleanupOperator",
    "KonduktorError",
    "KonduktorHook",
    "KonduktorLaunchOperator",
    "KonduktorSecretOperator",
    "KonduktorServeDeleteOperator",
    "KonduktorServeOperator",
    "KonduktorStorageHook",
    "NodeHealthOperator",
    "OOMKilled",
    "OutputsNotSaved",
    "QueueTimeout",
    "ResultError",
    "RolloutFailed",
    "SecretError",
    "SpecError",
    "StartupError",
    "StorageError",
    "finished_jobs",
    "konduktor_pipeline",
    "render",
]

_MODULES = {
    "DeploymentSensor": "sensors.deployment",
    "GpuLabelOperator": "operators.cluster",
    "JobSetDeleteOperator": "operators.jobset",
    "JobSetFinishedTrigger": "triggers.finished",
    "JobSetLogsOperator": "operators.jobset",
    "JobSetResumeOperator": "operators.jobset",
    "JobSetSensor": "sensors.jobset",
    "JobSetSuspendOperator": "operators.jobset",
    "KonduktorCheckOperator": "operators.cluster",
    "KonduktorCleanupOperator": "operators.cluster",
    "JobSetTrigger": "triggers.jobset",
    "KonduktorHook": "hooks.konduktor",
    "KonduktorLaunchOperator": "operators.launch",
    "KonduktorSecretOperator": "operators.secret",
    "KonduktorServeDeleteOperator": "operators.serve",
    "KonduktorServeOperator": "operators.serve",
    "KonduktorStorageHook": "hooks.storage",
    "NodeHealthOperator": "operators.cluster",
    "finished_jobs": "_runtime.worker.finished_jobs",
    "konduktor_pipeline": "pipeline",
    "render": "_runtime.prepare.render",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'exceptions')}"), name)
