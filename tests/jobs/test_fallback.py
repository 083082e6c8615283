"""Tests which entry of its resources a job goes on with, and what it carries over to that entry."""

import asyncio
from dataclasses import replace

import pytest

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.jobs.recovery.handover import Handover
from airflow_provider_konduktor._core.jobs.recovery.successor import successor
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import gpu_seconds
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.entries import Entries, Entry
from airflow_provider_konduktor._core.plan.fit import Fit, Room
from airflow_provider_konduktor._core.plan.ranking import choose
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Connector
from tests.support.jobs import pod_of, task
from tests.support.training import Launch

FREE, UNKNOWN, FULL, NEVER = (Fit(room) for room in (Room.FREE, Room.UNKNOWN, Room.FULL, Room.NEVER))


def entries(*sizes, **keys):
    return Entries(
        tuple(
            Entry(n, None, None, None, "a", None, None, None, size, False) for n, size in enumerate(sizes, 1)
        ),
        **keys,
    )


@pytest.mark.parametrize(
    ("fits", "prefers_room", "jobs_ahead", "index"),
    [
        ([NEVER, FULL, FREE], False, None, 1),
        ([FULL, UNKNOWN, FREE], True, None, 2),
        ([FULL, UNKNOWN, UNKNOWN], True, None, 1),
        ([NEVER, Fit(Room.UNREACHABLE)], False, None, None),
        ([Fit(Room.FULL, waiting=3), FULL], False, 3, None),
        ([Fit(Room.FULL, waiting=3), Fit(Room.FULL, waiting=2)], False, 3, 1),
        ([FULL, UNKNOWN], False, 0, 1),
    ],
)
def test_the_choice_follows_order_room_and_the_place_in_a_queue(fits, prefers_room, jobs_ahead, index):
    listed = entries(*[1] * len(fits), prefers_room=prefers_room)
    assert choose(listed, range(len(fits)), fits.__getitem__, jobs_ahead).index == index


@pytest.mark.parametrize(
    ("keys", "usable"),
    [
        ({"current": 2}, [2, 3, 0, 1]),
        ({"out_of_memory": 16}, [1, 3]),
        ({"out_of_memory": 64}, [3]),
        ({"refused": (0, 3)}, [1, 2]),
    ],
)
def test_the_list_starts_again_without_the_entries_that_are_ruled_out(keys, usable):
    assert entries(16, 32, 8, 64, **keys).usable() == usable


def test_a_place_in_a_queue_is_given_up_only_once_for_an_entry_whose_room_is_unknown():
    def index(waited, waiting):
        return choose(
            entries(1, 1, waited=waited), [1], lambda _: Fit(Room.UNKNOWN, waiting=waiting), 0
        ).index

    assert (index((0,), 50), index((0, 1), 50), index((0, 1), 0)) == (1, None, 1)


@pytest.mark.parametrize(
    ("own", "other", "policy"),
    [
        ("service_account", "connection", "service_account"),
        ("copy", "connection", "connection"),
        ("connection", "copy", "connection"),
    ],
)
def test_another_cluster_gets_the_tasks_bucket_and_no_more_keys_than_either_connection_allows(
    connection, own, other, policy
):
    conn_id = connection(bucket="s3://own", storage_conn_id="keys", pod_credentials=own)
    settings = Clusters(Connector.of(conn_id)).settings(
        connection(bucket="s3://theirs", pod_credentials=other)
    )
    assert (str(settings.layers().bucket), settings.storage_conn_id, settings.pod_credentials) == (
        "s3://own",
        "keys",
        policy,
    )


def moved(first, second, replacement):
    """Return the JobSet of the task `second`, as it follows that of `first` after 100 s of running."""
    jobset = render(first)[-1]
    jobset["metadata"] |= {"uid": "first", "creationTimestamp": "1970-01-01T00:00:00Z"}
    jobset["metadata"]["annotations"] |= RunHistory(run_seconds=100, until=500).as_annotation()
    replacement = replace(replacement, entries=entries(1, 2, current=1))
    manifest = render(second)[-1]
    Handover.of(successor(JobState(jobset, ()), replacement, None, None)).apply(manifest)
    manifest["metadata"] |= {"uid": "second", "creationTimestamp": "1970-01-01T00:10:00Z"}
    return manifest


def test_the_next_entry_has_the_jobs_uid_attempts_restarts_and_gpu_seconds():
    config = {"job_config": {"max_restarts": 3, "max_disruptions": 0}}
    replacement = Replacement("", 500, 1, 2, counted_restarts=1, is_out_of_memory=True)
    jobset = moved(
        task("a", accelerators="H100:4", **config), task("a", accelerators="A100:8", **config), replacement
    )
    state = JobState(jobset, ())
    assert (state.ref.uid, state.restarts, state.launched_at) == ("first", 2, 0)
    assert jobset["spec"]["failurePolicy"]["maxRestarts"] == 2
    assert dict(conventions.variables(jobset))[conventions.LAST_ATTEMPT] == "4"
    assert gpu_seconds(state, 110) == 100 * 4 + 10 * 8


def test_the_next_entry_gets_new_claims_that_its_pods_mount():
    spec = task("a", volumes={"/scratch": {"size": 5}})
    jobset = moved(spec, spec, Replacement("", 500, 0, 0, 0))
    [[claim]] = (policy["templates"] for policy in jobset["spec"]["volumeClaimPolicies"])
    mounts = {mount["mountPath"]: mount["name"] for mount in pod_of(jobset)["containers"][0]["volumeMounts"]}
    assert mounts["/scratch"] == claim["metadata"]["name"] == "konduktor-claim-0-r1"


def test_a_job_goes_on_after_a_wait_and_after_an_oom_kill(hook, kube):
    run = """
        dd if=/dev/zero of=/dev/null bs=150M count=1
        echo "$KONDUKTOR_RESOURCES" > $KONDUKTOR_OUTPUT_DIR/result.json
    """
    spec = task(
        run,
        ordered=[{"cpus": "4000+", "memory": 0.125}, {"memory": 0.125}, {"memory": 0.5}],
        job_config={"fallback_seconds": 3},
        config={"kubernetes": {"autoscaler": "generic"}},  # So the first entry may yet get a node.
    )
    launch = Launch(hook.konduktor_conn_id, spec).begin()
    summary = launch.result()
    assert summary["result"] == summary["resources"]
    assert (summary["resources"]["entry"], summary["restarts"]) == (3, 1)
    assert launch.lines("within fallback_seconds (3s) with entry 1")
    kube.wait_until_empty()


def test_an_interrupt_cancels_what_is_left_on_a_sessions_event_loop(connection):
    left = []

    def interrupted():
        with Clusters(Connector.of(connection())) as clusters:
            left.append(clusters.session()._portal.start_task_soon(asyncio.sleep, 30))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert left[0].cancelled()
