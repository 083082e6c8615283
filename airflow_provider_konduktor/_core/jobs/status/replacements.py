"""Describe the replacement of a job's JobSet by another of the same name, as annotations store it.

A JobSet cannot restart while one of its pods is on a dead node, and its node affinity cannot change. So the
job gets a new JobSet. `Replacement` is on the old one from the decision on, and `Predecessors` is on the new
one. All that a replacement needs is stored in the cluster, so any monitor can go on with it.
"""

from dataclasses import dataclass, field

from airflow_provider_konduktor._core.conversions import from_annotation
from airflow_provider_konduktor._core.jobs.status.work_queue import QueueProgress
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import (
    PREDECESSORS_ANNOTATION,
    REPLACEMENT_ANNOTATION,
)

# The log names at most this many nodes for one replacement.
MAX_NAMED_NODES = 8


@dataclass(frozen=True)
class Replacement:
    """The decision to replace a JobSet.

    Attributes:
        cause: Sentences for the task's log.
        noticed_at: When the fault first showed. It stays the same while the job waits for room.
        attempt: The attempt that was current.
        next_attempt: The number of the next JobSet's first attempt.
        counted_restarts: How many of this JobSet's restarts counted against maxRestarts before the fault.
        lost_nodes: The nodes whose pods will not stop when they are told to.
        avoided: The nodes that the next JobSet avoids.
        renames: The replicated jobs that need new names, because their Jobs were never created.
        is_gang: Whether the job is of no use until all its pods have nodes.
        waits_for: The UIDs of a work queue's pods that may finish first. Until they have, the job counts as
            running.
        not_before: The earliest time for the next JobSet.
        tries_without_room: How many JobSets in a row did not get a node for every pod.
        entries: Those of the next JobSet, if it has another entry of the task's resources.
        is_out_of_memory: Whether the entry changes because of an OOM kill, and not because of a wait.
    """

    cause: str
    noticed_at: float
    attempt: int
    next_attempt: int
    counted_restarts: int
    lost_nodes: tuple[str, ...] = ()
    avoided: AvoidedNodes = field(default_factory=AvoidedNodes)
    renames: tuple[str, ...] = ()
    is_gang: bool = False
    waits_for: tuple[str, ...] = ()
    not_before: float = 0
    tries_without_room: int = 0
    entries: Entries | None = None
    is_out_of_memory: bool = False

    @property
    def was_waiting(self) -> bool:
        """Return whether the job has lacked nodes since `noticed_at`."""
        return bool(self.tries_without_room or (self.entries and not self.is_out_of_memory))

    @classmethod
    def of(cls, jobset: Object) -> "Replacement | None":
        return from_annotation(cls, jobset, REPLACEMENT_ANNOTATION)


@dataclass(frozen=True)
class Predecessors:
    """What a JobSet carries over from those that it replaces.

    Attributes:
        count: How many there were.
        losses: How many of them lost a node.
        launched_at: When the first was created.
        last_uid: The UID of the last.
        replacement: Why the last was replaced.
        queue: What is left of a work queue.
        earlier_entries: The run seconds and the GPU seconds of the job's earlier entries.
    """

    count: int
    losses: int
    launched_at: float
    last_uid: str
    replacement: Replacement
    queue: QueueProgress | None = None
    earlier_entries: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, jobset: Object) -> "Predecessors | None":
        return from_annotation(cls, jobset, PREDECESSORS_ANNOTATION)
