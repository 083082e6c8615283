"""Tests what monitors on one event loop share and what they must not. Costs are counted, never timed."""

import asyncio
import json
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.cache import WORKLOADS, JobCache
from airflow_provider_konduktor._core.jobs.status import kueue as queue_module
from airflow_provider_konduktor._core.jobs.status.kueue import JOB_UID_LABEL, QueuePositions, Workload
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitor, JobMonitorOptions
from airflow_provider_konduktor._core.kube import informer
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.monitor.events import Output, Progress
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.following import complete, unmanaged
from tests.support.jobs import HOLD
from tests.support.neighbours import make_noise
from tests.support.proxy import is_log


@pytest.fixture
def received(monkeypatch):
    """Return a list that collects every object that the API server sends to an informer."""
    items, compact = [], informer.Informer._compact

    def noting(self, item):
        items.append(kept := compact(self, item))
        return kept

    monkeypatch.setattr(informer.Informer, "_compact", noting)
    return items


def names(items):
    return {item["metadata"]["name"] for item in items}


def test_monitors_share_one_watch_make_no_requests_while_they_wait_and_end_it_when_done(
    kube, proxy, start, monkeypatch
):
    monkeypatch.setattr(timings, "watch_timeout", 600)
    refs = [unmanaged(kube, f"job-{number}") for number in range(20)]
    followers = [start(ref) for ref in refs]
    wait_until(
        lambda: all(each.of(Progress) for each in followers) and len(proxy.watches()) == 3, "all to wait"
    )
    for ref, follower in zip(refs, followers, strict=True):
        assert sorted(proxy.watches()) == ["events", "jobsets", "pods"]
        complete(kube, ref.name)
        assert follower.outcome().job.state == "Completed"
    # Each of the three kinds takes a list and a watch, and each job's pods are read once more at its end.
    assert len(proxy.requests) == 6 + len(refs)
    wait_until(lambda: not proxy.watches(), "the watches to end")


def test_a_monitor_that_starts_late_sees_the_current_state(kube, start):
    waiting, done = unmanaged(kube, "waiting"), unmanaged(kube, "done")
    first = start(waiting)
    wait_until(lambda: first.of(Progress), "the watch to start")
    complete(kube, "done")
    assert start(done).outcome().failure is None


def test_a_monitor_whose_events_are_not_consumed_blocks_no_other(launch, kube, proxy, start):
    async def stop_listening():
        async with (
            connect(CredentialSource(kube_config=proxy.config)) as cluster,
            aclosing(JobMonitor(cluster, noisy.ref, JobMonitorOptions({0})).events()) as events,
        ):
            while not (isinstance(event := await anext(events), Output) and event.lines):
                pass
            first_output.append(event)
            await asyncio.Future()

    noisy, first_output = launch(f"seq 100000; echo done; {HOLD}"), []
    other = start(unmanaged(kube, "other"))
    slow = other.portal.start_task_soon(stop_listening)
    noisy.wait_for_line("done", 0)
    wait_until(lambda: first_output, "the slow one's first lines")
    complete(kube, "other")
    assert other.outcome().failure is None
    assert proxy.watches().count("jobsets") == 1
    assert slow.cancel()


def test_a_monitor_that_fails_on_an_object_ends_no_wait_but_its_own(kube, start, monkeypatch):
    def seen(self, kind, item, gone):
        if armed and self.ref.name == "failing":
            raise ZeroDivisionError
        usual(self, kind, item, gone)

    usual, armed = JobCache.on_object, []
    monkeypatch.setattr(JobCache, "on_object", seen)
    failing, other = (start(unmanaged(kube, name)) for name in ("failing", "other"))
    wait_until(
        lambda: all(each.position.progress.attempt == 0 for each in (failing, other)), "both to reconcile"
    )
    armed.append(True)
    complete(kube, "failing")
    with pytest.raises(ZeroDivisionError):
        failing.outcome()
    complete(kube, "other")
    assert other.outcome().failure is None


def test_300_open_log_streams_do_not_block_a_delete(launch, kube, proxy, start):
    async def delete():
        async with connect(CredentialSource(kube_config=proxy.config)) as cluster:
            assert cluster.users == 301
            await stop.delete(cluster, to_delete)

    # The proxy holds the streams before they reach the kubelet, which may have only 128 inotify instances.
    proxy.hold = lambda request: is_log(request) and "before"
    job, to_delete = launch(HOLD), unmanaged(kube, "to-delete")
    job.pod(0)
    followers = [start(job.ref, ranks={0}) for _ in range(300)]
    wait_until(lambda: len(proxy.held) == 300, "the streams to open")
    followers[0].portal.call(delete)
    assert sum(map(is_log, list(proxy.open.values()))) == 300
    wait_until(lambda: kube.names("jobsets") == [job.name], "the other JobSet to go")


def test_the_api_server_filters_out_unrelated_pods_and_events(kube, proxy, start, received):
    make_noise(kube, "before")
    follower = start(unmanaged(kube, "ours"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    make_noise(kube, "after")
    last = {"metadata": {"name": "last"}, "type": "Warning", "reason": "FailedMount"}
    kube.request("POST", "events", body=last | {"involvedObject": {"namespace": kube.namespace}})
    wait_until(lambda: "last" in names(received), "a warning that might be ours")
    complete(kube, "ours")
    follower.outcome()
    assert names(received) == {"ours", "last"}


def test_a_worker_is_sent_no_other_jobset_nor_its_pods(launch, received):
    launch(HOLD).pod(0)
    job = launch("true")
    job.wait()
    others = {name for name in names(received) if not name.startswith(job.name)}
    assert job.name in names(received)
    assert others <= names(item for item in received if "involvedObject" in item)


def test_the_jobs_of_a_sweep_take_little_more_memory_than_one(launch, kube, start, received):
    def parts(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return {id(value)}.union(*map(parts, inner))

    held = {"kubernetes": {"jobset_config": {"spec": {"managedBy": "example.com/nobody"}}}}
    jobs = [launch("true", envs={"RATE": str(rate)}, config=held) for rate in range(5)]
    follower = start(jobs[0].ref)
    wait_until(lambda: follower.position.progress.attempt == 0, "the list")
    stored = kube.get("jobsets")
    for each in stored:
        del each["metadata"]["managedFields"]
    assert received == stored
    assert len(parts(received)) < 2 * len(parts(received[0]))


@pytest.mark.parametrize(
    ("new", "model"),
    [
        ({"a": [1, {"b": 2}], "c": None}, {"a": [1], "d": 3}),
        ({"a": [[], {}]}, {"a": [{}, [], 5]}),
        ({"a": None}, {"b": None}),
        ({"b": 1, "a": "x"}, {"a": {"x": 1}, "b": [1]}),
    ],
)
def test_sharing_parts_changes_neither_object(new, model):
    before = json.dumps([new, model], sort_keys=True)
    assert json.dumps([informer.reuse_equal_parts(new, model), model], sort_keys=True) == before


def test_a_queue_is_sorted_once_for_all_its_monitors_and_again_after_a_change(monkeypatch):
    def workload(number, priority=0):
        about = {"uid": str(number), "labels": {JOB_UID_LABEL: str(number)}}
        about["creationTimestamp"] = f"2026-01-01T00:{number // 60:02}:{number % 60:02}Z"
        return {"metadata": about, "spec": {"queueName": "main", "priority": priority}}

    def positions():
        return [shared.derive(QueuePositions).ahead_of(Workload(item)) for item in items]

    shared, items = (
        informer.Informer(None, WORKLOADS, "space"),
        [workload(number) for number in range(1000)],
    )
    for item in reversed(items):
        shared._publish(item, gone=False)
    monkeypatch.setattr(queue_module, "parse_time", counted := Mock(wraps=queue_module.parse_time))
    assert positions() == list(range(1000))
    assert counted.call_count < 15 * 1000
    shared._publish(workload(1000, priority=1), gone=False)
    assert positions() == list(range(1, 1001))
