"""Tests that a job keeps one JobSet, and leaves nothing behind, wherever its replacement is interrupted.

The sandbox has one node here, so each test asks for the replacement as a monitor would, with an annotation.
"""

import json
import time
from dataclasses import asdict

import pytest

from airflow_provider_konduktor import JobSetFinishedTrigger, KonduktorHook
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.identity import REPLACEMENT_ANNOTATION
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.finished_trigger import Store, running, with_store
from tests.support.following import followers
from tests.support.jobs import Job, task
from tests.support.proxy import running_proxy

RUN = """
    echo "attempt $RESTART_ATTEMPT"
    [ $RESTART_ATTEMPT != 0 ] || sleep 999
    echo 1 > $KONDUKTOR_OUTPUT_DIR/result.json
"""
# The writes of one replacement, in order. The monitor is held just after the API server has acted on one.
STEPS = [
    ("POST", "secrets", 1),
    ("PATCH", "-replacement", 1),
    ("PATCH", "-scripts", 1),
    ("DELETE", "jobsets/", 1),
    ("POST", "jobsets", 1),
    ("PATCH", "-scripts", 2),
    ("PATCH", "-replacement", 2),
    ("DELETE", "-pending", 1),
]


@pytest.fixture
def interrupt(sandbox, connection):
    """Return a function that runs `then` while a monitor is held at each step of a replacement."""

    def run(then, steps=STEPS):
        def scenario(kube, step):
            method, part, count = step
            hook = KonduktorHook(
                connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace)
            )
            job = Job(hook, kube, hook.launch(task(RUN, num_nodes=2)))
            job.wait_for_line("attempt 0", rank=0)
            with running_proxy(kube.account.kubeconfig) as proxy, followers(proxy.config) as start:
                seen = []

                def hold(request):
                    if request.method == method and part in request.path:
                        seen.append(request)
                        return "after" if len(seen) == count else None
                    return None

                proxy.hold = hold
                monitor = start(job.ref, owns=True)
                ask_for_replacement(job)
                wait_until(lambda: proxy.held, f"the request {step}")
                then(job, monitor, lambda: proxy.release(proxy.held[0]))

        sandbox.run_in_namespaces(scenario, steps)

    return run


def ask_for_replacement(job, **fields):
    replacement = Replacement(
        "A test asks for it.", time.time(), attempt=0, next_attempt=1, counted_restarts=0, **fields
    )
    job.kube.patch(
        "jobset",
        job.name,
        {"metadata": {"annotations": {REPLACEMENT_ANNOTATION: json.dumps(asdict(replacement))}}},
    )


def assert_completes_once(job):
    summary = job.wait()
    assert (summary.uid, summary.restarts, summary.result) == (job.ref.uid, 1, 1)
    [jobset] = job.kube.get("jobsets")
    assert not jobset["metadata"].get("ownerReferences")
    for item in job.kube.get("secrets,services"):
        assert [owner["uid"] for owner in item["metadata"]["ownerReferences"]] == [jobset["metadata"]["uid"]]
    started = job.kube.get("events", "--field-selector=reason=Scheduled")
    assert len(started) == 4


def test_another_monitor_finishes_a_replacement_after_a_crash_between_the_two_jobsets(interrupt):
    def crash(job, monitor, release):
        monitor.stop()
        assert job.kube.names("jobsets") == []
        assert_completes_once(job)

    interrupt(crash, [("DELETE", "jobsets/", 1)])


@pytest.mark.slow
def test_another_monitor_finishes_a_replacement_after_a_crash_at_any_step(interrupt):
    def crash(job, monitor, release):
        monitor.stop()
        assert_completes_once(job)

    interrupt(crash)


@pytest.mark.slow
def test_a_monitor_that_stalls_at_any_step_harms_nothing_after_another_has_finished(interrupt):
    def stall(job, monitor, release):
        job.wait()
        release()
        assert monitor.outcome().job.state == "Completed"
        assert_completes_once(job)

    interrupt(stall)


@pytest.mark.slow
def test_a_stop_at_any_step_leaves_nothing_even_if_the_monitor_goes_on(interrupt):
    def stop(job, monitor, release):
        job.hook.delete(job.name, uid=job.ref.uid)
        release()
        assert monitor.outcome().job.state == "Deleted"
        job.kube.wait_until_empty()

    interrupt(stop)


def test_a_monitor_that_only_watches_follows_the_job_to_its_next_jobset(launch, start):
    job = launch(RUN)
    watcher = start(job.ref, ranks={0})
    watcher.wait_for_line("attempt 0")
    ask_for_replacement(job)
    watcher.wait_for_note("A test asks for it.")
    job.wait()
    assert watcher.outcome().job.result == 1
    assert watcher.lines() == ["attempt 0", "attempt 1"]
    assert watcher.notes("A test asks for it.") == ["A test asks for it."]


@pytest.mark.parametrize("propagation", ["Background", "Foreground"])
def test_a_jobset_that_is_deleted_while_it_waits_to_be_replaced_ends_the_wait(
    launch, start, kube, propagation
):
    job = launch(RUN)
    monitor = start(job.ref, owns=True)
    with kube.pinned(job.pod_name(0)):
        ask_for_replacement(job, not_before=time.time() + 999)
        monitor.wait_for_note("A test asks for it.")
        kube.request("DELETE", "jobsets", job.name, propagationPolicy=propagation)
        assert monitor.outcome().job.state == "Deleted"
    kube.wait_until_empty()


def test_startup_timeout_ends_the_wait_for_a_pod_that_does_not_stop(launch, kube):
    job = launch(RUN)
    pod = job.pod(0)
    ask_for_replacement(job)
    pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    deadline = next_deadline(
        JobState(kube.get("jobsets")[0], [(pod, False)]), Timeouts(startup=60), time.time(), FirstSeen()
    )
    assert deadline.at == parse_time("2026-01-01T00:01:00Z")
    assert "It waits for rank 0 to stop" in deadline.failure.summary


def test_the_finished_trigger_reports_a_replaced_job_once(launch, hook, monkeypatch):
    monkeypatch.setattr(timings, "finished_batch_pause", 0)
    trigger = JobSetFinishedTrigger(
        konduktor_conn_id=hook.konduktor_conn_id, states=["Completed", "Failed", "Deleted"]
    )
    with running(with_store(trigger, store := Store())) as next_event:
        wait_until(lambda: store, "its first list")
        job = launch(RUN)
        job.wait_for_line("attempt 0", rank=0)
        ask_for_replacement(job)
        job.wait()
        event = next_event()
        assert (event["uid"], event["state"], event["result"]) == (job.ref.uid, "Completed", 1)
        later = launch("true")
        assert next_event()["name"] == later.name
