"""Tests that the soak test's checks can fail."""

import json
from dataclasses import asdict

import pytest

from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors, Replacement
from airflow_provider_konduktor._core.manifests.identity import JOB_UID_LABEL, PREFIX
from tests.soak.verdicts import duplicates, forks, in_two_clusters, restored_rightly


def event(uid, state=None, kind="MODIFIED", job=None):
    metadata = {
        "uid": uid,
        "annotations": {PREFIX + "run-id": "run"},
        "labels": {JOB_UID_LABEL: job} if job else {},
    }
    return {"type": kind, "object": {"metadata": metadata, "status": {"terminalState": state}}}


@pytest.mark.parametrize(
    ("ending", "history", "count"),
    [
        ("completes", [event("a", "Completed"), event("b")], 1),
        ("fails", [event("a"), event("b")], 1),
        ("fails", [event("a", "Failed"), event("b")], 0),
        ("hangs", [event("a"), event("b")], 1),
        ("completes", [event("a", kind="DELETED"), event("b", job="a")], 0),
        ("completes", [event("a", kind="DELETED"), event("b")], 1),
        ("hangs", [event("a", kind="DELETED"), event("b"), event("c", job="a")], 1),
    ],
)
def test_the_count_of_duplicates_finds_a_second_job(ending, history, count):
    assert duplicates(history, {"run": ending}) == count


def test_a_job_that_is_live_in_both_clusters_at_once_is_found():
    a, b, ended = (event(*arguments)["object"] for arguments in (("a",), ("b",), ("a", "Failed")))
    assert in_two_clusters([a], [b], [a]) == {"run"}
    assert in_two_clusters([a], [b], []) == in_two_clusters([ended], [b], [ended]) == set()


def test_a_jobset_with_two_successors_is_found():
    earlier = json.dumps(asdict(Predecessors(1, 0, 0, "a", Replacement("", 0, 0, 0, 0))))
    successor = {"metadata": {"annotations": {PREFIX + "predecessors": earlier}}}
    assert (forks({"b": successor}), forks({"b": successor, "c": successor})) == ([], ["a"])


def saved(run, step, lineage="job"):
    return f"{lineage} 000-00{run} {step}\n" * 2


@pytest.mark.parametrize(
    ("found", "is_right"),
    [
        ([[""], [saved(0, 1)], [saved(0, 1)], [saved(2, 51)]], True),
        ([[""], [saved(0, 1)], [saved(0, 51)]], False),
        ([[""], [saved(0, 1)], [""]], False),
        ([[""], [saved(0, 1), saved(0, 51)]], False),
        ([[""], ["job 000-000 1\n"]], False),
        ([[saved(0, 1)]], False),
        ([], False),
    ],
    ids=["right", "a late save", "lost", "ranks differ", "half", "from nowhere", "no record"],
)
def test_the_check_of_restores_finds_a_wrong_one(found, is_right):
    restores = {
        f"000-00{run}-{rank}-pod": text for run, texts in enumerate(found) for rank, text in enumerate(texts)
    }
    assert restored_rightly(restores) == is_right
