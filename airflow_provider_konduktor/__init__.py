"""Train and serve models on Kubernetes from Apache Airflow.

Airflow imports this package whenever it looks for providers, so each public name is imported on first use.
Add a new name to both branches below. Type checkers and editors read the first, and Python runs the second.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._runtime.prepare.render import render as render
    from ._runtime.worker.finished_jobs import finished_jobs as finished_jobs
    from .exceptions import *  # noqa: F403
    from .hooks.konduktor import KonduktorHook as KonduktorHook
    from .hooks.storage import KonduktorStorageHook as KonduktorStorageHook
    from .operators.cluster import GpuLabelOperator as GpuLabelOperator
    from .operators.cluster import KonduktorCheckOperator as KonduktorCheckOperator
    from .operators.cluster import KonduktorCleanupOperator as KonduktorCleanupOperator
    from .operators.cluster import NodeHealthOperator as NodeHealthOperator
    from .operators.jobset import JobSetDeleteOperator as JobSetDeleteOperator
    from .operators.jobset import JobSetLogsOperator as JobSetLogsOperator
    from .operators.jobset import JobSetResumeOperator as JobSetResumeOperator
    from .operators.jobset import JobSetSuspendOperator as JobSetSuspendOperator
    from .operators.launch import KonduktorLaunchOperator as KonduktorLaunchOperator
    from .operators.release import KonduktorPromoteOperator as KonduktorPromoteOperator
    from .operators.release import KonduktorRollbackOperator as KonduktorRollbackOperator
    from .operators.secret import KonduktorSecretOperator as KonduktorSecretOperator
    from .operators.serve import KonduktorServeDeleteOperator as KonduktorServeDeleteOperator
    from .operators.serve import KonduktorServeOperator as KonduktorServeOperator
    from .pipeline import konduktor_pipeline as konduktor_pipeline
    from .sensors.deployment import DeploymentSensor as DeploymentSensor
    from .sensors.jobset import JobSetSensor as JobSetSensor
    from .triggers.finished import JobSetFinishedTrigger as JobSetFinishedTrigger
    from .triggers.jobset import JobSetTrigger as JobSetTrigger
else:
    _EXPORTS = {
        "_runtime.prepare.render": ["render"],
        "_runtime.worker.finished_jobs": ["finished_jobs"],
        "exceptions": [
            "ClusterError",
            "JobDisrupted",
            "JobFailed",
            "JobStalled",
            "JobTimeout",
            "KonduktorError",
            "OOMKilled",
            "OutputsNotSaved",
            "QueueTimeout",
            "ResultError",
            "RolloutFailed",
            "SecretError",
            "SpecError",
            "StartupError",
            "StorageError",
        ],
        "hooks.konduktor": ["KonduktorHook"],
        "hooks.storage": ["KonduktorStorageHook"],
        "operators.cluster": [
            "GpuLabelOperator",
            "KonduktorCheckOperator",
            "KonduktorCleanupOperator",
            "NodeHealthOperator",
        ],
        "operators.jobset": [
            "JobSetDeleteOperator",
            "JobSetLogsOperator",
            "JobSetResumeOperator",
            "JobSetSuspendOperator",
        ],
        "operators.launch": ["KonduktorLaunchOperator"],
        "operators.secret": ["KonduktorSecretOperator"],
        "operators.release": ["KonduktorPromoteOperator", "KonduktorRollbackOperator"],
        "operators.serve": ["KonduktorServeDeleteOperator", "KonduktorServeOperator"],
        "pipeline": ["konduktor_pipeline"],
        "sensors.deployment": ["DeploymentSensor"],
        "sensors.jobset": ["JobSetSensor"],
        "triggers.finished": ["JobSetFinishedTrigger"],
        "triggers.jobset": ["JobSetTrigger"],
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
