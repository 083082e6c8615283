"""Counts the lost and repeated lines in the logs of a job that prints "line 1", "line 2" and so on."""

import re
from dataclasses import astuple, dataclass

from airflow_provider_konduktor._airflow.log_truncation import ERASED_NOTICE
from airflow_provider_konduktor._runtime.triggerer.saved_position import HELD_UP_NOTICE, REPEAT_NOTICE

GAP_NOTICE = re.compile(r"may be missing|earlier lines are missing|cannot be read:|deleted with their pods")
MAY_REPEAT_SECONDS = 10


@dataclass
class LineCounts:
    lines: int = 0
    lost: int = 0
    lost_under_notice: int = 0
    repeated: int = 0
    repeated_under_notice: int = 0

    def __add__(self, other):
        return LineCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @classmethod
    def of_tries(cls, tries, last):
        """Return the sum of the counts for all of a task's tries.

        The last try's log must be complete. If that try only reported an earlier outcome, then the log of the
        last try that followed the job must be complete.
        """

        def says(entries, *starts):
            return any(message.startswith(starts) for _, message in entries)

        complete = tries[-1]
        if says(complete, "An earlier try saw"):
            *_, complete = (each for each in tries if says(each, "Created JobSet", "Adopting JobSet"))
        return sum((cls.of(each, last if each is complete else None) for each in tries), cls())

    @classmethod
    def of(cls, entries, last=None):
        """Return the counts for the log of one try.

        `entries` are (seconds, message). With no `last`, the try was interrupted and its log may end
        anywhere. A line that comes out of order counts both as lost and as repeated.

        `REPEAT_NOTICE` covers a repeat of what was printed in the 10 s up to the last line before it.
        `ERASED_NOTICE` comes after the gap that it covers. `HELD_UP_NOTICE` covers the repeats within 10 s of
        it.
        """
        counts, printed_at, highest, latest = cls(), {}, 0, 0
        gap_announced, may_repeat = False, set()
        held_up = [seconds for seconds, message in entries if message == HELD_UP_NOTICE]
        for seconds, message in [*entries, *([(0, f"[rank 0] line {last + 1}")] if last else [])]:
            gap_announced |= bool(GAP_NOTICE.search(message))
            if message == ERASED_NOTICE:
                counts.lost_under_notice += counts.lost
                counts.lost = 0
                gap_announced = True
            if message == REPEAT_NOTICE:
                may_repeat |= {
                    number for number, at in printed_at.items() if at >= latest - MAY_REPEAT_SECONDS
                }
            if not (found := re.fullmatch(r"\[rank 0\] line (\d+)", message)):
                continue
            number = int(found[1])
            if number > highest:
                counts.lost_under_notice += (number - highest - 1) * gap_announced
                counts.lost += (number - highest - 1) * (not gap_announced)
                highest, gap_announced = number, False
            elif number in may_repeat:
                may_repeat.remove(number)
                counts.repeated_under_notice += 1
            elif any(abs(seconds - at) <= MAY_REPEAT_SECONDS for at in held_up):
                counts.repeated_under_notice += 1
            else:
                counts.repeated += 1
            printed_at[number] = latest = seconds
        counts.lines = last or highest
        return counts
