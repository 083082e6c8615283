"""The answer to one question about a cluster."""

from dataclasses import dataclass

OK, OFF, WARNING, FAILED = "ok", "off", "warning", "failed"
NAMES = (
    *("server", "configuration", "jobset-api", "jobset-controller", "queue", "bucket", "log-store", "gpus"),
    *(
        "may-run-jobs",
        "may-serve",
        "may-list-nodes",
        "may-count-free-gpus",
        "may-run-probes",
        "may-change-nodes",
    ),
)


@dataclass(frozen=True)
class Check:
    """`status` is "ok", "warning", "failed", or "off" for something optional that is not set up."""

    name: str
    status: str
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.status}): {self.detail} {self.remedy}".rstrip()
