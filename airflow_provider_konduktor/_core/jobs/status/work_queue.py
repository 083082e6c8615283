"""Tell how far a work queue has got. Its Job runs each item as one completion index, and retries each alone.

A JobSet that replaces another runs only the items that are left, so its indexes are positions in a list.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from airflow_provider_konduktor._core.jobs.status.outcome import Failure
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object

MAX_LISTED = 20
# The item's number, and the number of its next attempt.
Item = tuple[int, int]


@dataclass(frozen=True)
class QueueProgress:
    """What the earlier JobSets of a work queue have done.

    Attributes:
        items: Those that are left, in the form of `format_items`.
        size: The job's `num_nodes`.
        restarts: How often the items that are not left ran again.
        failed: The items that have used up their restarts.
        failure: Why the first of those failed.
        result: The result of item 0, if that has finished.
    """

    items: str
    size: int
    restarts: int = 0
    failed: tuple[int, ...] = ()
    failure: Failure | None = None
    result: Any = None


def is_work_queue(jobset: Object) -> bool:
    jobs = (entry["template"]["spec"] for entry in jobset["spec"].get("replicatedJobs", ()))
    return any("backoffLimitPerIndex" in job for job in jobs) and conventions.uses_entrypoint(jobset)


def format_items(items: Iterable[Item]) -> str:
    """Return the items as words of the form FIRST:LAST:ATTEMPT, which the entrypoint reads."""
    ranges = groupby(enumerate(items), lambda entry: (entry[1][0] - entry[0], entry[1][1]))
    numbers = ((attempt, [number for _, (number, _) in entries]) for (_, attempt), entries in ranges)
    return " ".join(f"{each[0]}:{each[-1]}:{attempt}" for attempt, each in numbers)


@functools.lru_cache(maxsize=16)
def parse_items(text: str) -> tuple[Item, ...]:
    ranges = (map(int, entry.split(":")) for entry in text.split())
    return tuple((number, attempt) for first, last, attempt in ranges for number in range(first, last + 1))


def describe_items(numbers: Iterable[int]) -> str:
    """Return words such as "item 3" or "items 3, 7 and 9"."""
    names = [str(number) for number in sorted(numbers)]
    if len(names) > MAX_LISTED:
        names[MAX_LISTED:] = [f"{len(names) - MAX_LISTED} more"]
    return f"items {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"item {names[0]}"
