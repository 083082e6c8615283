"""Tests KonduktorCleanupOperator on jobs that Airflow could not stop itself."""

import pytest

from airflow_provider_konduktor import KonduktorCleanupOperator, SpecError
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, PREFIX
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, driver_and_workers
from tests.support.proxy import status


def test_it_refuses_to_run_without_an_installation_id():
    with pytest.raises(SpecError, match=r"Set \[konduktor\] installation_id"):
        KonduktorCleanupOperator(task_id="cleanup").execute({})


def job_of(task):
    return task.wait_for_line("Created JobSet").partition("/")[2].rstrip(".")


def live(kube):
    return {
        item["metadata"]["name"]
        for item in kube.get("jobsets")
        if "deletionTimestamp" not in item["metadata"]
    }


def test_it_deletes_the_orphans_of_ended_tasks_and_nothing_else(fault_airflow, kube, launch):
    for triggerer in fault_airflow.triggerers:
        fault_airflow.crash(triggerer)
    mapped = fault_airflow.start("mapped_once", kube, run=HOLD)
    marked, waiting = (mapped.task(map_index=index) for index in range(2))
    deleted, elsewhere, detached = (
        fault_airflow.start(dag_id, kube, run=HOLD).task()
        for dag_id in ("once_deferred", "once_deferred", "detached")
    )
    for task in (marked, waiting, deleted, elsewhere):
        task.wait_for("deferred")
    assert detached.wait() == "success"
    for task in (marked, elsewhere):
        task.mark("failed")
    deleted.run.mark("failed")
    deleted.run.delete()
    kube("label", "jobset", job_of(elsewhere), f"{INSTALLATION_LABEL}=another-airflow", "--overwrite")
    others = {launch(HOLD).name, kube.create(driver_and_workers("theirs", HOLD, HOLD))["metadata"]["name"]}

    # A worker on its last try dies between the Secret and the JobSet.
    proxy = fault_airflow.proxy
    proxy.hold = lambda request: request.method == "POST" and request.path.endswith("/jobsets") and "before"
    crashed = fault_airflow.start("once_worker", kube, run=HOLD).task()
    wait_until(lambda: proxy.held, "the create", 300)
    crashed.kill_worker()
    assert crashed.wait() == "failed"
    [unowned] = [
        item["metadata"] for item in kube.get("secrets") if not item["metadata"].get("ownerReferences")
    ]
    assert unowned["annotations"][PREFIX + "run-id"] == crashed.run.run_id

    before, orphans = live(kube), {job_of(marked), job_of(deleted)}
    for dag_id, left in (("cleanup_dry", before), ("cleanup", before - orphans)):
        cleanup = fault_airflow.start(dag_id, kube).task("cleanup")
        assert cleanup.wait() == "success"
        done = cleanup.xcoms()
        assert (set(done["stopped"]), done["removed"]) == (
            orphans,
            [f"Secret {unowned['name']}", f"Service {unowned['name'].replace('-scripts', '-pending')}"],
        )
        assert live(kube) == left
        assert (unowned["name"] in kube.names("secrets")) == (dag_id == "cleanup_dry")
    assert left == others | {job_of(task) for task in (waiting, elsewhere, detached)}
    cause = f"its task mapped_once.train[0] of the run {mapped.run_id} has the state failed"
    assert f"Stopped {job_of(marked)}, because {cause}." in cleanup.log()

    assert not [path for method, path in proxy.requests if method == "GET" and "/secrets?" in path]

    waiting.mark("success")
    proxy.answer = lambda request: status(403, "no") if request.path.endswith("/services") else None
    cleanup = fault_airflow.start("cleanup", kube).task("cleanup")
    assert (cleanup.wait(), cleanup.xcoms()["stopped"]) == ("success", [job_of(waiting)])
    cleanup.wait_for_line("Services cannot be listed")
