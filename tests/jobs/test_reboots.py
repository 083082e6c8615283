"""Tests what is concluded after a node's reboot, on objects from a real cluster that were then edited."""

import copy

import pytest

from airflow_provider_konduktor._core.jobs.recovery import decisions
from airflow_provider_konduktor._core.jobs.status.ranks import merge_update
from airflow_provider_konduktor._core.jobs.watch.result import has_lost_result
from airflow_provider_konduktor._core.manifests.conventions import GIVE_UP_CODE, REBOOT_CODE, RESTART_CODE
from airflow_provider_konduktor._core.pods.pod import Pod
from tests.support.recordings import SOURCES, one_rank_finished, state


@pytest.fixture(params=SOURCES)
def running(request):
    return one_rank_finished(request)


def ended(pod, code, reason="Error", **fields):
    pod = copy.deepcopy(pod)
    terminated = {"exitCode": code, "reason": reason, "finishedAt": "2100-01-01T00:00:00Z", **fields}
    pod["status"]["containerStatuses"][0]["state"] = {"terminated": terminated}
    pod["status"]["phase"] = "Failed" if code else "Succeeded"
    return pod


def rebooted_ranks(jobset, *pods):
    return [rank.number for rank in decisions.ended_with_their_nodes(state(jobset, *pods))]


@pytest.mark.parametrize(("code", "expected"), [(1, [1]), (0, []), (RESTART_CODE, []), (GIVE_UP_CODE, [])])
def test_a_reboot_is_left_to_the_failure_policy_unless_another_rank_crashed(running, code, expected):
    jobset, first, second = running
    assert rebooted_ranks(jobset, ended(first, code), ended(second, REBOOT_CODE, "Unknown")) == expected


def test_a_restart_that_a_reboot_has_just_used_up_is_given_back(running):
    jobset, first, second = running
    jobset["status"] = {"restarts": 1, "restartsCountTowardsMax": 1}
    pods = ended(first, 1), ended(second, REBOOT_CODE, "Unknown")
    pods[1]["spec"]["nodeName"] = "rebooted"
    assert rebooted_ranks(jobset, *pods) == [1]
    replacement = decisions.for_lost_nodes(state(jobset, *pods), {"rebooted": 1.0})
    assert (replacement.counted_restarts, replacement.next_attempt) == (0, 1)


def test_a_termination_message_that_was_seen_outlasts_the_reboot_that_erases_it(running):
    jobset, pod, _ = running
    before = ended(pod, 0, "Completed", message='{"exit":0,"step":"run","how":"ended","value":7}')
    after = ended(pod, 0, "Completed")
    assert has_lost_result(state(jobset, after))
    assert Pod(merge_update(before, after)).report.value == "7"
    assert not has_lost_result(state(jobset, merge_update(before, after)))
