"""Tests how a job's lines become records of the task's log."""

from unittest.mock import Mock

import pytest

from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._runtime.reporting import BURST_LINES, log_event


def records(lines):
    log_event(log := Mock(), Output("rank 3", lines, "log", Cursor()))
    return [call.args[0] % call.args[1:] for call in log.info.call_args_list]


@pytest.mark.parametrize(("count", "expected"), [(0, 0), (49, 49), (50, 1)])
def test_only_a_burst_shares_a_record_and_each_line_keeps_its_rank(count, expected):
    found = records([f"{number}%s" for number in range(count)])
    assert len(found) == expected
    assert "\n".join(found) == "\n".join(f"[rank 3] {number}%s" for number in range(count))


def test_log_group_markers_inside_a_burst_have_their_own_records():
    lines = ["a", "::group::one", "::group::two", *[""] * BURST_LINES, "::endgroup::"]
    empty = "\n".join(["[rank 3] "] * BURST_LINES)
    assert records(lines) == ["[rank 3] a", "::group::one", "::group::two", empty, "::endgroup::"]
