"""Tests how the soak test counts lost and repeated log lines."""

import pytest

from airflow_provider_konduktor._airflow.log_truncation import ERASED_NOTICE
from airflow_provider_konduktor._runtime.triggerer.saved_position import HELD_UP_NOTICE, REPEAT_NOTICE
from tests.support.numbered_lines import LineCounts

WHOLE = ["Created JobSet a/b.", "[rank 0] line 1", "[rank 0] line 2"]
CUT = ["Adopting JobSet a/b, from an earlier try.", "[rank 0] line 1"]
KILLED_AT_ONCE = ["Worker startup parse complete"]
REPORTS = ["An earlier try saw b complete, so nothing runs again."]


@pytest.mark.parametrize(
    ("tries", "lost"),
    [
        ([WHOLE, KILLED_AT_ONCE, REPORTS, KILLED_AT_ONCE, REPORTS], 0),
        ([CUT, WHOLE], 0),
        ([WHOLE, CUT, KILLED_AT_ONCE, REPORTS], 1),
        ([WHOLE, CUT], 1),
        ([WHOLE, KILLED_AT_ONCE], 2),
    ],
)
def test_the_try_that_saw_the_job_end_must_have_every_line(tries, lost):
    assert LineCounts.of_tries([[(0, message) for message in each] for each in tries], 2).lost == lost


def entries(*items):
    return [(at, item if isinstance(item, str) else f"[rank 0] line {item}") for at, item in items]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (entries((0, 1), (1, 2), (2, 3)), LineCounts(3)),
        (entries((0, 1), (1, 3)), LineCounts(3, lost=1)),
        (entries((0, 1), (1, 2)), LineCounts(3, lost=1)),
        (entries((0, 1), (1, "lines may be missing"), (1, 3)), LineCounts(3, lost_under_notice=1)),
        (entries((0, 2), (1, ERASED_NOTICE), (2, 3)), LineCounts(3, lost_under_notice=1)),
        (entries((0, ERASED_NOTICE), (1, 1), (2, 3)), LineCounts(3, lost=1)),
        (entries((0, 1), (1, 2), (2, 2), (2, 3)), LineCounts(3, repeated=1)),
        (entries((0, 1), (20, 2), (50, REPEAT_NOTICE), (50, 1), (50, 2), (50, 3)), LineCounts(3, 0, 0, 1, 1)),
        (entries((0, 1), (1, 2), (2, 1), (50, 2), (50, HELD_UP_NOTICE), (51, 3)), LineCounts(3, 0, 0, 1, 1)),
    ],
)
def test_lost_and_repeated_lines_are_counted_with_and_without_a_notice(log, expected):
    assert LineCounts.of(log, last=3) == expected
