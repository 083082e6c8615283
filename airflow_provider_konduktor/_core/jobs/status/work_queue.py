"""Tell how far a work queue has got. Its Job runs each item as one completion index, and retries each alone.

A JobSet that replaces another runs only the items that are left, so its indexes are positions in a list.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from airflow_provider_konduktor._core.jobs.status.outcome import Failure
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object

MAX_LISTED = 20


class Item(NamedTuple):
    """An item that is left, with how often it has run, and how many of those runs count as failures."""

    number: int
    attempts: int = 0
    failures: int = 0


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
    """Return the items as words of the form FIRST:LAST:ATTEMPTS:FAILURES, which the entrypoint reads."""
    words = []
    # Consecutive numbers have the same difference from their positions in the list.
    rows = (
        (number - position, attempts, failures, number)
        for position, (number, attempts, failures) in enumerate(items)
    )
    for (_, attempts, failures), group in groupby(rows, lambda row: row[:3]):
        numbers = [number for *_, number in group]
        words.append(f"{numbers[0]}:{numbers[-1]}:{attempts}:{failures}")
    return " ".join(words)


@functools.lru_cache(maxsize=16)
def parse_items(text: str) -> tuple[Item, ...]:
    ranges = (map(int, entry.split(":")) for entry in text.split())
    return tuple(
        Item(number, *counts) for first, last, *counts in ranges for number in range(first, last + 1)
    )


def parse_indexes(text: str) -> Iterator[int]:
    """Yield the numbers of a list such as "1,3-5", which is the form of a Job's `completedIndexes`."""
    for entry in filter(None, text.split(",")):
        first, _, last = entry.partition("-")
        yield from range(int(first), int(last or first) + 1)


def describe_items(numbers: Iterable[int]) -> str:
    """Return words such as "item 3" or "items 3, 7 and 9"."""
    names = [str(number) for number in sorted(numbers)]
    if len(names) > MAX_LISTED:
        names[MAX_LISTED:] = [f"{len(names) - MAX_LISTED} more"]
    return f"items {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"item {names[0]}"
