"""Tests jobs that a real Kueue queues, admits and preempts."""

import time

import pytest

from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts, next_deadline
from airflow_provider_konduktor._core.jobs.status.kueue import Workload
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.monitor.first_seen import FirstSeen
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD
from tests.support.proxy import status

SAVER = f"trap 'echo saved; exit 0' TERM; echo running; {HOLD}"


@pytest.fixture
def blocker(launch, queue):
    job = launch(HOLD, **queue.keys())
    job.pod(0)
    return job


@pytest.mark.slow
def test_a_job_says_why_it_waits_and_how_many_are_ahead_and_runs_once_admitted(
    launch, kube, queue, blocker, start, monkeypatch
):
    monkeypatch.setattr(timings, "first_wait_reminder", 2)
    earlier = launch("true", **queue.keys())
    created = parse_time(
        wait_until(lambda: queue.workload(earlier.ref), "a Workload")["metadata"]["creationTimestamp"]
    )
    wait_until(lambda: time.time() > created + 1, "the next second")
    job = launch("true", **queue.keys())
    # The startup timeout does not count the time in the queue.
    follower = start(job.ref, timeouts=Timeouts(startup=600))
    follower.wait_for_note("Kueue has not admitted it: ")
    assert follower.wait_for_note("ahead").endswith(f"1 job is ahead of it in the queue {queue.name}.")
    assert [pod["metadata"]["ownerReferences"][0]["name"] for pod in kube.get("pods")] == [
        f"{blocker.name}-workers-0"
    ]
    blocker.release(0)
    outcome = follower.outcome()
    assert (outcome.failure, outcome.job.queued_seconds >= 2) == (None, True)
    assert "insufficient unused quota for cpu" in follower.notes("has not admitted")[0]
    assert len(follower.notes(f"Kueue has admitted it from the queue {queue.name}.")) == 1
    # A reminder that is due before the Workload exists quotes this sentence, so only exact matches count.
    assert follower.notes().count(f"It waits in the queue {queue.name}.") == 1


@pytest.mark.slow
def test_a_job_that_kueue_skips_gets_the_reason_only_of_a_job_with_the_same_request(
    launch, queue, blocker, start
):
    # With StrictFIFO, Kueue considers only the first job in the queue.
    queue.change({"queueingStrategy": "StrictFIFO"})
    first = launch("true", **queue.keys())
    start(first.ref).wait_for_note("Kueue has not admitted it: ")
    refused = queue.workload(first.ref)["metadata"]
    wait_until(lambda: time.time() > parse_time(refused["creationTimestamp"]) + 1, "the next second")
    twin = start(launch("echo another command", **queue.keys()).ref)
    larger = start(launch("true", num_nodes=2, **queue.keys()).ref)
    assert twin.wait_for_note("Kueue has not admitted it: ").endswith(
        f"10m more needed. Kueue gave that reason for {refused['name']}, which has the same request."
    )
    larger.wait_for_note("Kueue has given no reason.")
    assert (larger.notes("has not admitted"), twin.notes("no reason")) == ([], [])


@pytest.mark.slow
def test_queue_timeout_counts_the_wait_and_startup_timeout_does_not(launch, queue, blocker, start):
    failure = (
        start(launch("true", **queue.keys()).ref, timeouts=Timeouts(queue=8, startup=0.1)).outcome().failure
    )
    assert (failure.kind, "insufficient unused quota" in failure.summary) == ("QueueTimeout", True)


@pytest.mark.slow
def test_a_preempted_job_saves_waits_and_runs_again_at_no_cost_to_max_restarts(launch, kube, queue, start):
    job = launch(SAVER, num_nodes=2, **queue.keys() | {"cpus": "5m+"})
    follower = start(job.ref, ranks={0}, owns=True)
    follower.wait_for_line("running")
    follower.wait_for_note("All 2 ranks are running.")
    urgent = launch(HOLD, **queue.keys(urgent=True))
    assert "Preempted to accommodate" in follower.wait_for_note("Kueue evicted it (Preempted)")
    wait_until(
        lambda: not [name for name in kube.names("pods") if name.startswith(job.name)], "its pods to go"
    )
    urgent.release(0)
    follower.wait_for_note("All 2 ranks are running.", count=2)
    follower.wait_for(lambda: follower.lines().count("running") == 2, "its second run")
    for rank in range(2):
        job.release(rank, job.attempt())
    assert (follower.outcome().failure, follower.notes("failed")) == (None, [])
    assert job.status().get("restartsCountTowardsMax", 0) == 0
    assert [line for line in follower.lines() if line != "Terminated"] == ["running", "saved", "running"]


@pytest.mark.slow
def test_a_job_that_is_preempted_before_it_starts_goes_back_to_waiting(launch, kube, queue, start):
    job = launch("true", image_id="sandbox.invalid/missing:1", **queue.keys())
    follower = start(job.ref, timeouts=Timeouts(startup=600))
    follower.wait_for_note("Rank 0 cannot start")
    urgent = launch(HOLD, **queue.keys(urgent=True))
    follower.wait_for_note("Kueue evicted it (Preempted)")
    wait_until(
        lambda: not [name for name in kube.names("pods") if name.startswith(job.name)], "its pod to go"
    )
    urgent.release(0)
    follower.wait_for_note("Rank 0 cannot start", count=2)
    assert job.status().get("restartsCountTowardsMax", 0) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"labels": {"kueue.x-k8s.io/queue-name": "misspelt"}}, "LocalQueue misspelt doesn't exist"),
        ({"cpus": "20m+"}, "> maximum capacity (10m)"),
        ({"memory": "1Mi"}, "resource memory unavailable in ClusterQueue"),
    ],
    ids=["no such queue", "too large", "no quota of that kind"],
)
def test_what_can_never_be_admitted_fails_without_a_timeout(launch, queue, start, keys, cause):
    failure = start(launch("true", **queue.keys() | keys).ref).outcome().failure
    assert (failure.kind, "can never start in the queue" in failure.summary) == ("StartupError", True)
    assert cause in failure.summary


TOO_LARGE = (
    "insufficient quota for {} in flavor {}, previously considered podsets requests (0) + current podset "
    "request (16) > maximum capacity (8)"
)
BUSY = "insufficient unused quota for {} in flavor {}, 4 more needed"


@pytest.mark.parametrize(
    ("reasons", "can_never_fit"),
    [
        ([TOO_LARGE.format("cpu", "a"), TOO_LARGE.format("cpu", "b")], True),
        ([TOO_LARGE.format("cpu", "a"), BUSY.format("memory", "a")], True),
        ([TOO_LARGE.format("cpu", "a"), BUSY.format("cpu", "b")], False),
        ([TOO_LARGE.format("cpu", "a"), "a reason from a later Kueue"], False),
        (["flavor a doesn't match node affinity", BUSY.format("cpu", "b")], False),
    ],
)
def test_a_request_can_never_fit_only_if_no_flavor_could_ever_take_it(reasons, can_never_fit):
    message = "couldn't assign flavors to pod set workers: " + ", ".join(reasons)
    waiting = {"type": "QuotaReserved", "status": "False", "message": message}
    assert Workload({"spec": {}, "status": {"conditions": [waiting]}}).can_never_fit is can_never_fit


@pytest.mark.slow
def test_a_missing_workload_is_reported_with_a_hint_about_the_priority_class(launch, queue, start):
    follower = start(launch("true", **queue.keys(**{"kueue.x-k8s.io/priority-class": "misspelt"})).ref)
    assert "Check that its priority class exists" in follower.wait_for_note("Kueue has made no Workload")


@pytest.mark.slow
def test_kueue_enforces_the_time_limit_over_all_attempts_and_the_wait_ends(launch, queue, start):
    job = launch("sleep 2; exit 1", job_config={"max_restarts": 100}, **queue.keys(maxRunDurationSeconds=20))
    outcome = start(job.ref).outcome()
    assert (outcome.failure.kind, outcome.job.state) == ("JobTimeout", "Suspended")
    assert "longer than its limit of 20 s" in outcome.failure.summary


@pytest.mark.slow
def test_a_rejected_admission_check_ends_the_wait(launch, kube, queue, start):
    check = {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "AdmissionCheck",
        "metadata": {"name": queue.name},
    }
    kube.create(check | {"spec": {"controllerName": "test.invalid/nobody"}})
    active = {"type": "Active", "status": "True", "reason": "Active", "message": ""}
    conditions = [active | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]
    kube.patch("admissioncheck", queue.name, {"status": {"conditions": conditions}}, "--subresource=status")
    queue.change({"admissionChecksStrategy": {"admissionChecks": [{"name": queue.name}]}})
    job = launch("true", **queue.keys())
    follower = start(job.ref)
    follower.wait_for_note(f"It has quota, and waits for the admission check {queue.name}.")
    workload = queue.workload(job.ref)
    rejected = [workload["status"]["admissionChecks"][0] | {"state": "Rejected", "message": "no capacity"}]
    kube.patch(
        "workload",
        workload["metadata"]["name"],
        {"status": {"admissionChecks": rejected}},
        "--subresource=status",
    )
    failure = follower.outcome().failure
    assert (failure.kind, "DeactivatedDueToAdmissionCheck" in failure.summary) == ("StartupError", True)
    kube("delete", "admissioncheck", queue.name, "--wait=false")


@pytest.mark.slow
def test_a_suspended_job_gives_back_its_quota_and_stays_down_until_it_is_resumed(
    launch, hook, kube, queue, start
):
    job = launch(SAVER, **queue.keys())
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("running")
    hook.suspend(job.name)
    assert "admission" not in queue.workload(job.ref)["status"]
    assert [pod for pod in kube.get("pods") if pod["status"]["phase"] == "Running"] == []
    follower.wait_for_note("and waits until it is resumed")
    assert launch("true", **queue.keys()).wait().state == "Completed"
    assert hook.get_job(job.name).state == "Suspended"
    hook.resume(job.name)
    follower.wait_for(lambda: follower.lines().count("running") == 2, "its second run")
    job.release(0, job.attempt())
    assert (follower.outcome().failure, follower.notes("failed")) == (None, [])


@pytest.mark.slow
def test_a_job_that_is_suspended_while_it_waits_is_not_admitted(launch, hook, queue, blocker):
    job = launch("true", **queue.keys())
    hook.suspend(job.name)
    later = launch("true", **queue.keys())
    blocker.release(0)
    assert (later.wait().state, hook.get_job(job.name).state) == ("Completed", "Suspended")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected_note"), [(403, "Workloads cannot be read"), (404, "The cluster has no Kueue")]
)
def test_workloads_that_cannot_be_read_do_not_fail_the_job(launch, queue, proxy, start, code, expected_note):
    proxy.answer = lambda request: status(code, "no") if "/apis/kueue" in request.path else None
    job = launch(HOLD, **queue.keys())
    follower = start(job.ref)
    follower.wait_for_note(expected_note)
    job.release(0)
    assert follower.outcome().failure is None
    assert len(follower.notes(expected_note)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("code", [403, 503])
def test_a_failed_fresh_read_of_workloads_does_not_hide_a_timeout(launch, queue, blocker, proxy, start, code):
    job = launch("true", **queue.keys())
    proxy.answer = lambda request: status(code) if job.ref.uid in request.query_string else None
    assert start(job.ref, timeouts=Timeouts(queue=1)).outcome().failure.kind == "QueueTimeout"
    assert any(job.ref.uid in path for _, path in proxy.requests)


@pytest.mark.slow
def test_a_job_that_has_waited_long_survives_a_queue_that_is_briefly_missing(launch, kube, queue):
    job = launch("true", labels={"kueue.x-k8s.io/queue-name": "gone"})
    workload = wait_until(
        lambda: (found := queue.workload(job.ref)) and Workload(found).refusal and found, "Kueue's answer"
    )
    state, seen = JobState(kube.get("jobsets")[0], (), workloads=[workload]), FirstSeen()
    later = time.time() + 36000
    assert [next_deadline(state, Timeouts(), later + wait, seen).at for wait in (0, 60)] == [later + 900] * 2
