"""`make bench` measures what these refusals cost."""

import pytest

from airflow_provider_konduktor import SpecError, render
from tests.support.oversized import CASES


@pytest.mark.parametrize("case", CASES)
def test_input_over_a_limit_is_refused_with_that_limit(case):
    make, limit = CASES[case]
    with pytest.raises(SpecError, match=limit):
        render(make())
