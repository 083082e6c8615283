"""Tell from a work queue's pods which of its items have run again, and which have failed for good."""

from dataclasses import dataclass
from functools import cached_property

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests.conventions import Object


@dataclass
class Items:
    """The items of a work queue.

    `pods` are those of `jobset`, and `earlier` is what the JobSets before it did.
    """

    jobset: Object
    pods: list[Rank]
    earlier: QueueProgress | None

    @cached_property
    def newest(self) -> dict[int, Rank]:
        """Return the last pod of each item."""
        return {rank.number: rank for rank in self.pods}

    @cached_property
    def failed(self) -> list[Rank]:
        """Return the last pod of each item that has used up its restarts in this JobSet."""
        job = self.jobset["spec"]["replicatedJobs"][0]["template"]["spec"]
        return [
            rank
            for rank in self.newest.values()
            if rank.succeeded_despite_oom_kill or _has_failed_for_good(rank, job)
        ]

    @property
    def failed_numbers(self) -> tuple[int, ...]:
        """Return the items that have used up their restarts in any of the job's JobSets."""
        earlier = self.earlier.failed if self.earlier else ()
        return tuple(sorted({*earlier, *(rank.number for rank in self.failed)}))

    @property
    def restarts(self) -> int:
        """Return how often any item has run again."""
        earlier = self.earlier.restarts if self.earlier else 0
        return earlier + sum(rank.item_attempt for rank in self.newest.values())


def _has_failed_for_good(rank: Rank, job: Object) -> bool:
    """Return whether a work queue's Job, which has the spec `job`, will not run this pod's item again."""
    if rank.phase != "Failed" or rank.ended_with_node:
        return False
    for rule in job["podFailurePolicy"]["rules"]:
        if "onExitCodes" in rule:
            matches = rank.main_terminated.get("exitCode") in rule["onExitCodes"]["values"]
        else:
            matches = condition(rank.item, "DisruptionTarget").get("status") == "True"
        if matches:
            return bool(rule["action"] == "FailIndex")
    # The Job does not count a pod that it has deleted itself, as it does when it is suspended.
    return bool(rank.item_failures >= job["backoffLimitPerIndex"]) and not (
        rank.is_deleted and not rank.report
    )
