"""Tests when a suspension counts as done. tests/jobs/test_queue.py tests suspension under Kueue."""

from concurrent.futures import ThreadPoolExecutor

from airflow_provider_konduktor._core.timings import timings
from sandbox.waiting import wait_until
from tests.support.following import unmanaged


def test_a_job_with_no_pods_yet_is_suspended_only_once_its_controller_says_so(
    kube, proxied_hook, proxy, monkeypatch
):
    monkeypatch.setattr(timings, "suspend_confirm_timeout", 300)
    name = unmanaged(kube, "slow").name
    with ThreadPoolExecutor() as pool:
        call = pool.submit(proxied_hook.suspend, name)
        wait_until(lambda: call.done() or len(proxy.requests) > 10, "it to ask again and again")
        returned_early = call.done()
        suspended = {"type": "Suspended", "status": "True", "reason": "SuspendedJobs", "message": ""}
        status = {"conditions": [suspended | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}
        kube.patch("jobset", name, {"status": status}, "--subresource=status")
        call.result()
    assert not returned_early


def test_a_controller_that_never_confirms_does_not_fail_the_suspension(hook, kube, monkeypatch):
    monkeypatch.setattr(timings, "suspend_confirm_timeout", 0.5)
    hook.suspend(unmanaged(kube, "silent").name)
    assert hook.get_job("silent").state == "Suspended"
