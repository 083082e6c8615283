"""Tests that a pod on a dead node blocks no Clear, stop, suspension or rollout."""

import pytest

from airflow_provider_konduktor import JobFailed
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD
from tests.support.servers import Site, Task, manifest
from tests.support.training import live_pods, node_of, without_checkpoints

pytestmark = pytest.mark.slow


def stuck_nodes(kube):
    return [pod["spec"]["nodeName"] for pod in kube.get("pods")]


@pytest.mark.parametrize("method", ["delete", "suspend"])
def test_a_stop_waits_only_for_the_pods_on_nodes_that_answer(cluster, kube, hook, method):
    job = hook.launch(without_checkpoints())
    node = node_of(kube, 1)
    node_of(kube, 0)
    cluster[node].cut_power()
    getattr(hook, method)(job.name, uid=job.uid)
    wait_until(lambda: stuck_nodes(kube) == [node], "only the stuck pod to be left")
    if method == "delete":
        assert kube.names("jobsets") == []
    else:
        hook.resume(job.name, uid=job.uid)
        assert hook.wait(job.name, uid=job.uid, timeout=180).state == "Completed"


def test_a_clear_starts_the_next_job_beside_the_stuck_pod(cluster, kube, launch):
    task = launch(without_checkpoints(), wait_for_completion=False)
    first = task.run()
    node = node_of(kube, 1)
    node_of(kube, 0)
    cluster[node].cut_power()
    task.ti.max_tries += 1
    second = task.run()
    assert kube.names("jobsets") == [second["name"]] != [first["name"]]
    assert task.lines(f"is on the node {node}, which has stopped answering.")
    assert node not in (node_of(kube, 0), node_of(kube, 1))


def test_a_retry_of_a_job_with_a_volume_waits_until_the_cut_off_pod_has_ended(
    cluster, kube, launch, tmp_path
):
    volume, mount = {"name": "v", "hostPath": {"path": str(tmp_path)}}, {"name": "v", "mountPath": "/shared"}
    spec = without_checkpoints(
        f"[ -e /shared/go ] || {HOLD}", num_nodes=1, volumes_of_pod=[volume], mounts=[mount]
    )
    task = launch(spec, retries=1).begin(until="attempt 0 runs")
    node = node_of(kube, 0)
    cluster[node].partition()
    kube.request("DELETE", "jobsets")
    with pytest.raises(JobFailed, match="was deleted"):
        task.result()
    (tmp_path / "go").touch()
    task.begin(until="it may still be writing to the volume at /shared")
    assert kube.names("jobsets") == []
    cluster[node].reconnect()
    assert task.result()["state"] == "Completed"


@pytest.mark.parametrize("strategy", ["RollingUpdate", "Recreate"])
def test_a_server_rolls_out_and_is_deleted_although_an_old_pod_is_stuck(cluster, kube, conn_id, strategy):
    def deploy(version):
        spec = manifest(version)
        spec["spec"]["strategy"] = {"type": strategy}
        return Task(conn_id, spec, startup_timeout=150).run()

    site = Site(kube, conn_id)
    deploy("one")
    [node] = stuck_nodes(kube)
    cluster[node].cut_power()
    cluster.wait_until_marked(node)
    assert deploy("two")["revision"] == 2
    site.wait_for_answer("two")
    assert site.deployment()["spec"]["strategy"]["type"] == strategy
    site.delete()
    assert stuck_nodes(kube) == [node]
    assert not live_pods(kube)
