"""Choose among the entries of a task's resources, given whether each has room."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.plan.fit import Fit, Room

# This returns the fit of the entry with an index. It is called only for the entries that the choice needs.
FitOf = Callable[[int], Fit]


@dataclass(frozen=True)
class Choice:
    """The index of the entry to take, if there is one, and a sentence about each that was skipped."""

    index: int | None
    skipped: list[str]


def choose(
    entries: Entries, candidates: Iterable[int], fit_of: FitOf, jobs_ahead: int | None = None
) -> Choice:
    """Return the first candidate that can fit, or under `any_of` the first of those with the most room.

    `jobs_ahead` is set for a job that has a place in a queue.
    """
    possible: list[tuple[Room, int]] = []
    skipped = []
    for index in candidates:
        fit, entry = fit_of(index), entries.all[index]
        if fit.room >= Room.NEVER:
            skipped.append(f"Skipping {entry}. {fit.reason}")
        elif jobs_ahead is not None and _is_no_better(fit, jobs_ahead, index in entries.waited):
            text = f"Skipping {entry}, which is no better than the job's place in its queue. {fit.reason}"
            skipped.append(text.strip())
        elif fit.room is Room.FREE or not entries.prefers_room:
            return Choice(index, skipped)
        else:
            possible.append((fit.room, index))
    return Choice(min(possible, key=lambda pair: pair[0])[1] if possible else None, skipped)


def _is_no_better(fit: Fit, jobs_ahead: int, has_waited: bool) -> bool:
    """Return whether an entry is not worth a place in a queue. One whose room is unknown is worth one try."""
    if fit.room is Room.FULL:
        return fit.waiting is None or fit.waiting >= jobs_ahead
    return fit.room is Room.UNKNOWN and has_waited and (fit.waiting or 0) > jobs_ahead
