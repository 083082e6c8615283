import pytest

from tests.support.numbered_lines import Tally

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
    assert Tally.of_tries([[(0, message) for message in each] for each in tries], 2).lost == lost
