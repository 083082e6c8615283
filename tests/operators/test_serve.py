"""Tests serving under a real scheduler, while workers and triggerers die and users end tasks."""

import pytest

from sandbox.waiting import wait_until
from tests.support.proxy import is_watch
from tests.support.servers import CRASH, HELD, SERVE, Site


@pytest.fixture
def each_site(sandbox, connection):
    def run(scenario, cases):
        def in_a_site(kube, case):
            conn_id = connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace)
            scenario(Site(kube, conn_id), case)

        sandbox.run_in_namespaces(in_a_site, cases)

    return run


def start(airflow, dag_id, site, version="new", run=HELD):
    return airflow.start(dag_id, site.kube, version=version, run=run).task("serve")


def test_ending_a_task_rolls_its_version_back(proxied, each_site):
    reasons = {
        "marked": "the task was marked failed",
        "cleared": "the task was cleared",
        "late": "execution_timeout has passed",
    }

    def scenario(site, case):
        dag_id, how = case
        site.deploy("good", metadata={"version": "good"})
        pods, secrets = site.pod_names(), site.kube.names("secrets")
        task = start(proxied, dag_id, site)
        if how != "late":
            task.wait_for_line("[replica 0] loading")
            if dag_id == "serve_deferred":  # The worker may have printed that line.
                task.wait_for_a_trigger_to_start()
            task.mark("failed") if how == "marked" else task.clear()
        message = f"The rollout of web was ended, because {reasons[how]}."
        # After a Clear, the trigger and the next try race to roll back, so either log may have the line.
        [line] = wait_until(
            lambda: [each for each in (*task.log(1), *task.log(2)) if each.startswith(message)],
            message,
            240,
            every=0.5,
        )
        assert line.endswith("the previous version goes on serving.")
        if how == "cleared":
            task.wait_for_line("[replica 0] loading", attempt=2)
            site.release()
            assert task.wait(attempt=2) == "success"
            site.wait_for_answer("new")
        else:
            assert task.wait() == "failed"
            wait_until(
                lambda: (site.pod_names(), site.kube.names("secrets")) == (pods, secrets), "the rollback"
            )
            assert site.hook.get_deployment("web").metadata == {"version": "good"}

    proxied.wait_for_triggerers()
    cases = [
        ("serve_deferred", "marked"),
        ("serve_worker", "marked"),
        ("serve_deferred", "cleared"),
        ("serve_briefly", "late"),
    ]
    each_site(scenario, cases)


@pytest.mark.slow
def test_a_task_that_is_ended_while_it_checks_its_rollout_before_it_defers_rolls_back(proxied, site):
    site.deploy("good")
    pods, proxy = site.pod_names(), proxied.proxy

    def is_the_check(request):
        # Only the monitor watches, and it starts after the task has first asked Airflow for its state.
        has_monitor = any(site.kube.namespace in path and "watch=" in path for _, path in proxy.requests)
        return has_monitor and not is_watch(request) and not proxy.held

    proxy.hold = lambda request: is_the_check(request) and "before"
    task = start(proxied, "serve_deferred", site)
    [request] = wait_until(lambda: proxy.held, "a request of the monitor", 300)
    task.mark("failed")
    proxy.release(request)
    task.wait_for_line("The rollout of web was ended, because the task was marked failed.")
    wait_until(lambda: site.pod_names() == pods, "the rollback")


@pytest.mark.slow
def test_the_teardown_aborts_a_canary_that_is_rejected_or_whose_promotion_is_marked_failed(
    proxied, each_site
):
    def scenario(site, answer):
        site.deploy("good")
        pods = site.pod_names()
        run = proxied.start("release", site.kube, version="new", run=SERVE)
        assert run.task("serve").wait() == "success"
        run.task("approve").answer(answer)
        if answer == "Approve":
            run.task("promote").wait_for_a_trigger_to_start()
            wait_until(lambda: len(site.pods_of("new")) == 2, "the promotion's pod")
            run.task("promote").mark("failed")
        assert run.task("abort").wait() == "success"
        assert run.task("promote").record()["state"] == ("failed" if answer == "Approve" else "skipped")
        wait_until(lambda: site.pod_names() == pods, "only the stable pod")
        assert site.kube.names("deployments") == ["web"]

    proxied.wait_for_triggerers()
    each_site(scenario, ["Reject", "Approve"])


@pytest.mark.slow
def test_a_deferred_rollback_that_is_marked_failed_leaves_the_serving_version(proxied, site):
    first = site.task("old", HELD).start()
    site.release()
    first.result(120)
    site.deploy("new")
    pods = site.pod_names()
    proxied.wait_for_triggerers()
    task = proxied.start("go_back", site.kube).task("rollback")
    task.wait_for_a_trigger_to_start()
    task.mark("failed")
    task.wait_for_line("The rollout of web was ended, because the task was marked failed.")
    wait_until(lambda: site.pod_names() == pods, "the restored pod to stop")
    assert [state for _, state in site.history()] == ["serving", "kept"]


@pytest.mark.slow
def test_a_rollback_is_logged_though_sigkill_follows_it_and_the_next_run_cleans_up(proxied, site):
    site.deploy("good")
    pods, secrets = site.pod_names(), site.kube.names("secrets")
    task = start(proxied, "serve_worker", site)
    task.wait_for_line("[replica 0] loading")
    with task.killed_after(site.kube, "PATCH"):
        task.mark("failed")
    task.wait_for_line("The rollout of web was ended, because the task was marked failed. It is rolled back")
    wait_until(lambda: site.pod_names() == pods, "the rollback")
    assert set(site.kube.names("secrets")) > set(secrets)
    site.deploy("good")
    assert (site.pod_names(), len(site.kube.names("secrets"))) == (pods, len(secrets))


def test_a_worker_killed_at_any_write_leaves_one_rollout_and_no_orphans(proxied, each_site):
    # These writes are the placeholder Deployment, the note that it prepares, a Secret, the rollout's start,
    # and its result.
    points, targets, counts = (
        [("deployments", 1), ("deployments", 2), ("secrets", 2), ("deployments", 3), ("deployments", 5)],
        {},
        {},
    )

    def hold(request):
        parts = request.path.split("/")
        if request.method != "PATCH" or "dryRun" in request.query or parts[-3] not in targets:
            return None
        counts[parts[-3], parts[-2]] = count = counts.get((parts[-3], parts[-2]), 0) + 1
        return "after" if (parts[-2], count) == targets[parts[-3]] else None

    def scenario(site, point):
        targets[site.kube.namespace] = point
        task = start(proxied, "serve_worker", site, run=SERVE)
        wait_until(
            lambda: any(site.kube.namespace in each.path for each in proxied.proxy.held), f"{point}", 300
        )
        task.kill_worker()
        assert task.wait(attempt=2) == "success"
        assert task.xcoms()["metadata"] == {"version": "new"}
        site.wait_for_answer("new")
        assert len(site.kube.names("secrets")) == 2
        assert len([each for each in site.kube.get("events") if each["reason"] == "SuccessfulCreate"]) == 1

    proxied.proxy.hold = hold
    each_site(scenario, points)


@pytest.mark.slow
def test_deferred_runs_roll_out_one_at_a_time_across_a_triggerer_crash(fault_airflow, site):
    first = start(fault_airflow, "serve_deferred", site, "first")
    first.wait_for_line("[replica 0] loading")
    first.wait_for("deferred")
    second = start(fault_airflow, "serve_deferred", site, "second", CRASH)
    second.wait_for("deferred")
    fault_airflow.crash(lost := first.triggerer())
    first.triggerer(other_than=lost)
    site.release()
    assert first.wait() == "success"
    assert first.xcoms()["return_value"] == {
        "name": "web",
        "namespace": site.kube.namespace,
        "endpoint": f"http://web.{site.kube.namespace}.svc:8000",
        "revision": 1,
        "replicas": 1,
        "metadata": {"version": "first"},
        "resources": None,
        "canary": None,
    }
    assert first.outlet_events() == [first.xcoms()["return_value"]]
    error = second.error()
    assert error.startswith("RolloutFailed: The rollout of web failed: the pod web-")
    assert error.endswith("The new pod's last lines:\n    no such model")
    assert second.wait(attempt=2) == "failed"
    assert second.xcoms()["failure"]["reason"] == "CrashLoopBackOff"
    site.wait_for_answer("first")


@pytest.mark.slow
def test_a_sensor_waits_for_the_rollout_and_a_teardown_removes_the_server(airflow, site):
    run = start(airflow, "serve_for_a_while", site).run
    run.task("sense").wait_for("deferred")
    site.release()
    assert run.wait() == "failed"
    assert run.task("sense").xcoms()["metadata"] == {"version": "new"}
    assert run.task("sense").outlet_events() == [run.task("sense").xcoms()["return_value"]]
    assert run.task("delete").wait() == "success"
    assert site.kube.names("deployments,pods,secrets,services") == []
