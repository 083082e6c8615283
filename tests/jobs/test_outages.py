"""Tests the monitor and the hook while their connection to a real API server fails."""

import asyncio
import json
import re
import sys
import time

import pytest
from aiohttp import web

from airflow_provider_konduktor import ClusterError, KonduktorHook
from airflow_provider_konduktor._core.jobs.cache import JobCache
from airflow_provider_konduktor._core.jobs.status.deadlines import Timeouts
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube import errors
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pool import connect
from airflow_provider_konduktor._core.monitor.events import Progress
from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.following import complete, unmanaged
from tests.support.jobs import HOLD, Pods, driver_and_workers, task
from tests.support.proxy import is_log, is_watch, status

TALKER = f"echo one; {HOLD}; echo two"


@pytest.fixture
def through(kube, connection, proxy):
    """Return a function that makes a hook which connects through the proxy as a given kubeconfig user."""

    def through(user=None):
        config = json.loads(proxy.config)
        config["contexts"][0]["context"]["user"] = "user"
        config["users"] = [{"name": "user", "user": user or {}}]
        hook = KonduktorHook(connection(kube_config_secret=json.dumps(config), namespace=kube.namespace))
        hook.config = json.dumps(config)
        return hook

    return through


def test_a_request_is_retried_through_five_minutes_of_outage_but_not_forever(monkeypatch):
    """The clock is fake and each sleep advances it, so the test takes no real time."""
    clock = [0.0]
    monkeypatch.setattr("tenacity.time.monotonic", lambda: clock[0])

    async def sleep(seconds):
        clock[0] += seconds

    def answered_after(outage):
        async def request():
            if clock[0] < outage:
                raise errors.ApiError("down", 503)
            return "answer"

        clock[0] = 0
        call = errors.retrying(timings.api_retry_timeout).copy(sleep=sleep)(request)
        with pytest.raises(StopIteration) as ended:
            call.send(None)
        return ended.value.value

    assert answered_after(300) == "answer"
    with pytest.raises(errors.ApiError):
        answered_after(3600)


def test_a_stored_create_that_gets_504_and_then_429_makes_one_job_after_the_delay(
    kube, proxy, through, caplog
):
    times = []

    def creates(request):
        return request.method == "POST" and request.path.endswith("/jobsets")

    def answer(request):
        if creates(request):
            times.append(time.monotonic())
            return status(429, "slow down", **{"Retry-After": "2"}) if len(times) == 2 else None
        return None

    proxy.answer, proxy.lose_reply = answer, lambda request: creates(request) and len(times) == 1
    ref = through().launch(task("true"))
    assert [(item["metadata"]["name"], item["metadata"]["uid"]) for item in kube.get("jobsets")] == [
        (ref.name, ref.uid)
    ]
    assert len(times) == 3
    assert times[2] - times[1] >= 2
    assert "Trying again for up to 600 s. The API server answered 429" in caplog.text


def test_each_kind_of_failed_answer_is_tried_again(kube, proxy, through):
    faults = [status(500), status(502), status(503), web.Response(text="<html>a proxy's page</html>")]
    proxy.answer = lambda request: faults.pop() if faults else None
    assert through().list_jobs() == []
    assert faults == []


def test_a_request_that_gets_no_answer_is_sent_again(kube, proxy, through, monkeypatch):
    monkeypatch.setattr(timings, "api_read_timeout", 3)
    proxy.hold = lambda request: request.path.endswith("/jobsets") and not proxy.held and "after"
    ref = through().launch(task("true"))
    assert (len(proxy.held), kube.names("jobsets")) == (1, [ref.name])


@pytest.mark.parametrize("form", ["status", "event"])
def test_a_watch_that_has_expired_is_listed_again_quietly(kube, proxy, start, form):
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    expired = {
        "type": "ERROR",
        "object": {"kind": "Status", "code": 410, "message": "too old resource version"},
    }

    def answer(request):
        if not is_watch(request):
            return None
        return status(410, "too old") if form == "status" else web.Response(text=json.dumps(expired) + "\n")

    proxy.answer = answer
    proxy.cut()
    complete(kube, "job")
    assert follower.outcome().failure is None
    assert follower.notes("Lost the connection") == []


def test_a_cut_watch_resumes_without_a_note_or_a_new_list(kube, proxy, start):
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    proxy.requests.clear()
    proxy.cut()
    complete(kube, "job")
    assert follower.outcome().failure is None
    assert follower.notes("Lost the connection") == []
    assert [path for _, path in proxy.requests if "/jobsets" in path and "watch" not in path] == []


@pytest.mark.slow
def test_a_watch_that_goes_silent_is_replaced(kube, proxy, start, monkeypatch):
    monkeypatch.setattr(timings, "watch_timeout", 8)
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: follower.of(Progress) and len(proxy.watches()) == 3, "the watches to start")
    proxy.mute()
    complete(kube, "job")
    assert follower.outcome().failure is None


def test_a_silent_watch_does_not_time_out_a_job_that_has_moved_on(kube, proxy, start, monkeypatch):
    monkeypatch.setattr(timings, "watch_timeout", 600)
    proxy.hold = lambda request: is_watch(request) and "before"
    follower = start(unmanaged(kube, "job"), timeouts=Timeouts(queue=15))
    wait_until(lambda: follower.of(Progress), "the first reconcile")
    complete(kube, "job")
    assert follower.outcome().failure is None


@pytest.mark.parametrize("restarts", [0, 1])
def test_the_cause_of_a_failure_is_reported_though_the_pod_watch_lags(
    kube, proxy, start, monkeypatch, restarts
):
    monkeypatch.setattr(timings, "pod_watch_lag", 600)
    monkeypatch.setattr(timings, "watch_timeout", 600)
    manifest = driver_and_workers("theirs", "sleep 999", "sleep 999", failurePolicy={"maxRestarts": restarts})
    follower = start(JobRef.of(kube.create(manifest)))
    follower.wait_for_note("All 3 ranks are running.")

    def of_pods(request):
        return is_watch(request) and request.path.endswith("/pods")

    def jobset_has_moved_on():
        seen = kube.get("jobsets")[0]["status"]
        return seen.get("restarts") or seen.get("terminalState")

    proxy.mute(of_pods)
    kube("delete", "pod", Pods(kube, "driver").pod_name(0))
    wait_until(jobset_has_moved_on, "the JobSet to restart or fail")
    proxy.cut(of_pods)
    message = follower.wait_for_note("Attempt 1 failed") if restarts else follower.outcome().failure.summary
    assert re.search(r"failed: rank 0 \(pod .*\) on node sandbox was told to stop", message)


def test_a_watch_that_replays_old_versions_does_not_undo_a_fresh_read(kube):
    """A job that started during an outage would otherwise be stopped for not starting, and its log ended."""
    suspended = kube.create(driver_and_workers("theirs", "sleep 999", "sleep 999", suspend=True))
    kube.patch("jobset", "theirs", {"spec": {"suspend": False}})
    pod = Pods(kube, "driver").pod(0)
    pending = pod | {"status": {"phase": "Pending"}}
    pending["metadata"] = pod["metadata"] | {"resourceVersion": suspended["metadata"]["resourceVersion"]}

    async def replay():
        async with connect(CredentialSource(kube_config_path=str(kube.account.kubeconfig))) as cluster:
            view = JobCache(cluster, JobRef.of(suspended))
            await view.refresh_jobset()
            await view.refresh_pods()
            view.on_object("JobSet", suspended, gone=False)
            view.on_object("Pod", pending, gone=False)
            assert not view.state().jobset["spec"]["suspend"]
            [driver] = (rank for rank in view.state().ranks if rank.number == 0)
            assert driver.phase == "Running"
            # Once the watch has caught up, older versions are accepted, as they must be after a backup is
            # restored.
            view.on_object("Pod", driver.item, gone=False)
            view.on_object("Pod", pending, gone=False)
            assert [rank.phase for rank in view.state().ranks if rank.number == 0] == ["Pending"]

    asyncio.run(replay())


def test_an_outage_and_its_end_are_each_reported_once_and_no_line_is_lost(launch, proxy, start):
    job = launch(f"{TALKER}; sleep 999")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("one")
    follower.wait_for_note("is running")
    proxy.refuse = lambda request: True
    proxy.cut()
    follower.wait_for_note("Lost the connection")
    job.release(0)
    job.wait_for_line("two", 0)
    proxy.refuse = lambda request: False
    follower.wait_for_note("Reconnected to the cluster.")
    follower.wait_for_line("two")
    assert follower.lines() == ["one", "two"]
    assert [len(follower.notes(part)) for part in ("Lost the connection", "is running")] == [1, 1]


def accept_only(proxy, valid):
    proxy.answer = lambda request: (
        None if request.headers.get("Authorization") == f"Bearer {valid()}" else status(401)
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["plugin", "file"])
def test_tokens_that_expire_during_a_job_are_renewed_for_watches_logs_and_the_delete(
    launch, kube, proxy, start, through, tmp_path, source
):
    file, valid = tmp_path / "token", ["first"]
    script = f"""
import json
status = {{"token": open({str(file)!r}).read()}}
version = "client.authentication.k8s.io/v1"
print(json.dumps({{"apiVersion": version, "kind": "ExecCredential", "status": status}}))
"""
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", script],
    }
    file.write_text("first")
    accept_only(proxy, lambda: valid[-1])
    hook = through({"exec": plugin} if source == "plugin" else {"tokenFile": str(file)})
    job = launch(TALKER)
    follower = start(job.ref, config=hook.config, ranks={0})
    follower.wait_for_line("one")
    # The old token is rejected before there is a new one, and for a while the source fails.
    valid.append("second")
    file.unlink()
    proxy.cut()
    follower.wait_for_note("Lost the connection")
    file.write_text("second")
    job.release(0)
    assert follower.outcome().failure is None
    assert follower.lines() == ["one", "two"]
    valid.append("third")
    file.write_text("third")
    hook.delete(job.name)
    assert kube.names("jobsets") == []


def test_a_token_that_never_worked_fails_at_once(proxy, through):
    accept_only(proxy, lambda: "right")
    with pytest.raises(ClusterError, match="answered 401"):
        through({"token": "wrong"}).list_jobs()
    assert len(proxy.requests) == 2


def test_a_token_that_is_not_renewed_in_time_ends_the_wait(kube, proxy, start, monkeypatch):
    monkeypatch.setattr(timings, "api_retry_timeout", 1)
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    accept_only(proxy, lambda: "another")
    proxy.cut()
    with pytest.raises(ClusterError, match="answered 401"):
        follower.outcome()


def test_forbidden_logs_are_reported_and_the_job_is_still_followed(launch, proxy, start):
    refusal = 'User "x" cannot get resource "pods/log"'
    proxy.answer = lambda request: status(403, refusal) if is_log(request) else None
    follower = start(launch("echo hi").ref, ranks={0})
    assert follower.outcome().failure is None
    [note] = follower.notes("cannot be read")
    assert refusal in note
    assert "Add that permission" in note


def test_a_permission_that_is_lost_for_a_moment_is_named_and_does_not_end_the_wait(kube, proxy, start):
    follower = start(unmanaged(kube, "job"))
    wait_until(lambda: len(proxy.watches()) == 3, "the watches to start")
    proxy.answer = lambda request: status(403, 'User "x" cannot watch resource "jobsets"')
    proxy.cut()
    assert "Add that permission" in follower.wait_for_note("Lost the connection")
    proxy.reset()
    complete(kube, "job")
    assert follower.outcome().failure is None
