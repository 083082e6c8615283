"""Tell from a work queue's pods which of its items have run again, and which have failed for good."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.manifests.conventions import Object


@dataclass
class Items:
    """The items of a work queue.

    `pods` are those of `jobset`, and `earlier` is what the JobSets before it did. If the job
    `gets_more_memory`, an OOM kill does not count as a failure of its item.
    """

    jobset: Object
    pods: list[Rank]
    earlier: QueueProgress | None
    gets_more_memory: bool = False

    @cached_property
    def newest(self) -> dict[int, Rank]:
        """Return the last pod of each item. A pod past max_restarts counts only if the item has no other."""
        return {rank.number: rank for rank in sorted(self.pods, key=self.is_within_limit)}

    @cached_property
    def failed(self) -> list[Rank]:
        """Return the last pod of each item that has used up its restarts in this JobSet."""
        pods = (rank for rank in self.newest.values() if not self.is_excused(rank))
        return [rank for rank in pods if rank.succeeded_despite_oom_kill or self._has_failed_for_good(rank)]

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

    def is_excused(self, rank: Rank) -> bool:
        return self.gets_more_memory and rank.was_oom_killed

    def is_within_limit(self, rank: Rank) -> bool:
        """Return whether max_restarts lets this pod run its item.

        The Job does not know of failures in earlier JobSets, so it may create a pod past the limit. That pod
        exits at once.
        """
        return bool(rank.item_failures <= self._job["backoffLimitPerIndex"])

    def failures_after(self, rank: Rank) -> int:
        """Return how many runs of the pod's item count against max_restarts, including this pod's."""
        excused = (pod for pod in self.pods if pod.number == rank.number and self.is_excused(pod))
        refund = sum(self._failure_action(pod) == "Count" for pod in excused)
        return rank.item_failures + (self._failure_action(rank) == "Count") - refund

    @property
    def _job(self) -> Object:
        return cast(Object, self.jobset["spec"]["replicatedJobs"][0]["template"]["spec"])

    def _has_failed_for_good(self, rank: Rank) -> bool:
        has_used_up_restarts = self.failures_after(rank) > self._job["backoffLimitPerIndex"]
        return has_used_up_restarts or self._failure_action(rank) == "FailIndex"

    def _failure_action(self, rank: Rank) -> str:
        """Return the action of the Job's podFailurePolicy for this pod, or Ignore if it has not failed."""
        if rank.phase != "Failed" or rank.ended_with_node:
            return "Ignore"
        for rule in self._job["podFailurePolicy"]["rules"]:
            if "onExitCodes" in rule:
                matches = rank.main_terminated.get("exitCode") in rule["onExitCodes"]["values"]
            else:
                matches = condition(rank.item, "DisruptionTarget").get("status") == "True"
            if matches:
                return str(rule["action"])
        # The Job does not count a pod that it has deleted itself, as it does when it is suspended.
        return "Ignore" if rank.is_deleted and not rank.report else "Count"
