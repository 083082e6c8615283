"""Define the names of the cluster checks, and the result of one check."""

from dataclasses import dataclass

OK, OFF, WARNING, FAILED = "ok", "off", "warning", "failed"
# This maps each file in rbac/ to the name of its check and what its role is needed for.
ROLES = {
    "jobs": ("may-run-jobs", "run jobs"),
    "serving": ("may-serve", "serve models"),
    "cluster-placement": ("may-list-nodes", "choose GPU nodes by their real labels"),
    "cluster-usage": ("may-count-free-gpus", "tell how many GPUs are free"),
    "probes": ("may-run-probes", "run Jobs that inspect nodes"),
    "cluster-nodes": ("may-change-nodes", "label and taint nodes"),
}
NAMES = (
    *("server", "configuration", "jobset-api", "jobset-controller", "queue", "bucket", "log-store", "gpus"),
    *(name for name, _ in ROLES.values()),
)


@dataclass(frozen=True)
class Check:
    """The result of one check.

    `status` is "ok", "warning", "failed", or "off" for something optional that is not set up.
    """

    name: str
    status: str
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.status}): {self.detail} {self.remedy}".rstrip()
