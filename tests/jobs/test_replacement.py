"""Tests that a job keeps one JobSet, and leaves nothing behind, wherever its replacement is interrupted.

The sandbox has one node here, so each test asks for the replacement as a monitor would, with an annotation.
"""

import json
import time
from dataclasses import asdict

import pytest

from airflow_provider_konduktor._core.jobs.status.replacements import Replacement
from airflow_provider_konduktor._core.manifests.identity import REPLACEMENT_ANNOTATION
from sandbox.waiting import wait_until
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
    from airflow_provider_konduktor import KonduktorHook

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


def ask_for_replacement(job):
    replacement = Replacement(
        "A test asks for it.", time.time(), attempt=0, next_attempt=1, counted_restarts=0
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
