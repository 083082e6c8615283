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

    A job that has a place in a queue, with `jobs_ahead` of it, leaves that for a full entry only if fewer
    jobs are waiting there.
    """
    possible: list[tuple[Room, int]] = []
    skipped = []
    for index in candidates:
        fit, entry = fit_of(index), entries.all[index]
        if fit.room >= Room.NEVER:
            skipped.append(f"Skipping {entry}. {fit.reason}")
        elif fit.room is Room.FULL and jobs_ahead is not None and fit.waiting >= jobs_ahead:
            skipped.append(
                f"Skipping {entry}, which is no better than the job's place in its queue. {fit.reason}"
            )
        elif fit.room is Room.FREE or not entries.prefers_room:
            return Choice(index, skipped)
        else:
            possible.append((fit.room, index))
    return Choice(min(possible, key=lambda pair: pair[0])[1] if possible else None, skipped)
