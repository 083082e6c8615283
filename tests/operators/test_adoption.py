"""Tests that a task has only one job, whenever its worker is killed."""

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods

# Each point names the request at which the worker dies, and whether the API server has acted on it by then.
POINTS = [
    ("POST", "secrets", "before"),
    ("POST", "services", "after"),
    ("POST", "jobsets", "before"),
    ("POST", "jobsets", "after"),
    ("PATCH", "services", "before"),
    ("DELETE", "jobsets", "before"),
    ("DELETE", "jobsets", "after"),
]


@pytest.mark.slow
def test_a_worker_that_is_killed_at_any_request_still_makes_one_job_that_runs_once(proxied, sandbox):
    proxy, points = proxied.proxy, {}

    def held_in(namespace):
        return next((request for request in proxy.held if f"/{namespace}/" in request.path), None)

    def hold(request):
        for namespace, (method, resource, when) in list(points.items()):
            if (
                request.method == method
                and f"/{namespace}/{resource}" in request.path
                and not held_in(namespace)
            ):
                return when
        return None

    def scenario(kube, point):
        points[kube.namespace] = point
        with kube.history("jobsets") as history:
            run = (
                f"""{HOLD}; echo '{{"try": '$AIRFLOW_CTX_TRY_NUMBER'}}' > $KONDUKTOR_OUTPUT_DIR/result.json"""
            )
            task = proxied.start("twice_worker", kube, run=run, nodes=2).task()
            if point[0] == "DELETE":
                for rank in range(2):
                    Pods(kube).release(rank)
            request = wait_until(lambda: held_in(kube.namespace), f"the request {point}", 300)
            task.kill_worker()
            if point[0] != "DELETE":
                task.wait_for_line("All 2 ranks are running.", attempt=2)
                # The dead worker's request is released only now, after the retry has its job running.
                proxy.release(request)
                assert all(item["metadata"]["ownerReferences"] for item in kube.get("secrets,services"))
                for rank in range(2):
                    Pods(kube).release(rank)
            assert task.wait(attempt=2) == "success"
            kube.wait_until_empty()
        assert {event["object"]["metadata"]["uid"] for event in history} == {task.xcoms()["uid"]}
        assert task.xcoms()["result.try"] == (1 if POINTS.index(point) >= 3 else 2)

    proxy.hold = hold
    sandbox.run_in_namespaces(scenario, POINTS)


@pytest.mark.slow
def test_a_retry_recreates_missing_dependents_so_that_the_job_can_restart(proxied, kube):
    task = proxied.start(
        "twice_worker", kube, run=f'echo started; [ "$RESTART_ATTEMPT" = 1 ] || {HOLD}', nodes=2
    ).task()
    task.wait_for_line("[rank 0] started")
    [name] = kube.names("jobsets")
    kube("delete", f"secret/{name}-scripts", f"service/{name}-barrier")
    task.kill_worker()
    task.wait_for_line(f"The job had lost {name}-barrier, {name}-scripts. Made again", attempt=2)
    kube.evict(Pods(kube).pod_name(1))
    assert task.wait(attempt=2) == "success"
    assert (task.xcoms()["name"], task.xcoms()["restarts"]) == (name, 1)
    kube.wait_until_empty()


def test_a_new_job_waits_until_the_pods_of_a_deleted_jobset_are_gone(proxied, kube):
    task = proxied.start("twice_worker", kube, run=f"trap '' TERM; echo started; {HOLD}").task()
    task.wait_for_line("[rank 0] started")
    [name], old = kube.names("jobsets"), Pods(kube).pod_name(0)
    kube("delete", "jobset", name, "--cascade=background")
    task.wait_for_line("The pods of ", attempt=2)
    assert kube.names("jobsets") == []
    kube("exec", old, "--", "touch", "/konduktor/output/go", check=False)
    task.wait_for_line("Created JobSet", attempt=2)
    assert old not in kube.names("pods")
    Pods(kube).release(0)
    assert task.wait(attempt=2) == "success"


@pytest.mark.slow
def test_a_job_that_waited_in_a_queue_is_adopted_and_one_that_timed_out_there_never_starts(
    fault_airflow, kube, queue
):
    conf = {"run": f"echo started; {HOLD}", "queue": queue.name}
    task = fault_airflow.start("twice_worker", kube, **conf).task()
    task.wait_for_line("[rank 0] started")
    late = [fault_airflow.start(f"queued_{mode}", kube, **conf).task() for mode in ("deferred", "worker")]
    task.kill_worker()
    task.wait_for_line("Adopting JobSet", attempt=2)
    for each in late:
        assert each.wait() == "failed"
        assert each.error().startswith("QueueTimeout: ")
    [jobset] = wait_until(lambda: len(found := kube.get("jobsets")) == 1 and found, "the others to go")
    assert jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["nodeSelector"]
    Pods(kube).release(0)
    assert task.wait(attempt=2) == "success"
    assert task.xcoms()["uid"] == jobset["metadata"]["uid"]
    kube.wait_until_empty()
