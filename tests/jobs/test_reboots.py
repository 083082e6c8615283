"""Tests what is concluded after a node's reboot, on objects from a real cluster that were then edited."""

import copy
import json
from dataclasses import asdict

import pytest

from airflow_provider_konduktor._core.jobs.recovery import decisions
from airflow_provider_konduktor._core.jobs.recovery.queue_progress import queue_progress
from airflow_provider_konduktor._core.jobs.status.failure import diagnose
from airflow_provider_konduktor._core.jobs.status.ranks import merge_update
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.work_queue import Item, parse_items
from airflow_provider_konduktor._core.jobs.watch.result import has_lost_result
from airflow_provider_konduktor._core.manifests.conventions import POD_INDEX, REBOOT_CODE, RESTART_CODE
from airflow_provider_konduktor._core.manifests.identity import REPLACEMENT_ANNOTATION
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


@pytest.mark.parametrize(
    ("first_event", "how", "expected"),
    [("failed 0", "ended", ("JobFailed", 0)), ("lost 1", "stopped", ("JobDisrupted", 1))],
)
def test_a_reboot_is_blamed_only_if_it_came_before_a_crash(running, first_event, how, expected):
    jobset, first, second = running
    report = json.dumps({"exit": 7, "step": "run", "how": how, "first": first_event})
    pods = ended(first, 7, message=report), ended(second, REBOOT_CODE, "Unknown")
    third = ended(first, RESTART_CODE, message='{"exit":143,"step":"run","how":"stopped","first":"failed 0"}')
    third["metadata"] |= {"uid": "third", "name": "third", "annotations": {POD_INDEX: "2"}}
    failure = diagnose(state(jobset, *pods, third), 0, {})
    assert (failure.kind, failure.rank) == expected


@pytest.mark.parametrize(("in_init", "expected"), [(False, []), (True, [1])])
def test_a_restart_that_a_reboot_has_just_used_up_is_given_back(running, in_init, expected):
    jobset, _, pod = running
    jobset["status"] = {"restarts": 1, "restartsCountTowardsMax": len(expected)}
    pod = ended(pod, REBOOT_CODE, "Unknown")
    if in_init:  # The failure policy excuses only the exit code of the main container.
        [main] = pod["status"]["containerStatuses"]
        pod["status"]["initContainerStatuses"][0]["state"], main["state"] = main["state"], {"waiting": {}}
    assert [rank.number for rank in decisions.ended_with_their_nodes(state(jobset, pod))] == expected
    replacement = decisions.for_lost_nodes(state(jobset, pod), {pod["spec"]["nodeName"]: 1.0})
    assert (replacement.counted_restarts, replacement.next_attempt) == (0, 1)


def test_a_termination_message_that_was_seen_outlasts_the_reboot_that_erases_it(running):
    jobset, pod, _ = running
    before = ended(pod, 0, "Completed", message='{"exit":0,"step":"run","how":"ended","value":7}')
    after = ended(pod, 0, "Completed")
    assert has_lost_result(state(jobset, after))
    assert Pod(merge_update(before, after)).report.value == "7"
    assert not has_lost_result(state(jobset, merge_update(before, after)))


@pytest.mark.parametrize(("erased", "left"), [(False, []), (True, [Item(0, attempts=1)])])
def test_a_queue_runs_item_0_again_only_if_a_reboot_has_erased_its_result(running, erased, left):
    jobset, *pods = running
    jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimitPerIndex"] = 0
    replacement = Replacement("", 500, 0, 1, 0, lost_nodes=("a",))
    jobset["metadata"]["annotations"] = {REPLACEMENT_ANNOTATION: json.dumps(asdict(replacement))}
    report = {} if erased else {"message": '{"exit":0,"step":"run","how":"ended"}'}
    finished = state(jobset, *(ended(pod, 0, "Completed", **report) for pod in pods))
    assert list(parse_items(queue_progress(finished, {0, 1}, {}, True, None).items)) == left
