"""Tests how a server chooses among the entries of its resources."""

import pytest

from airflow_provider_konduktor import DeploymentSensor, KonduktorServeDeleteOperator, SpecError
from tests.entries.ways import SMALL, Deferred, wait_until_nothing_is_left
from tests.support.servers import Task, server
from tests.support.two_clusters import hold_gpus

pytestmark = pytest.mark.slow
H100, A100, WEST = (
    {"accelerators": "H100:1"},
    {"accelerators": "A100:1"},
    {"accelerators": "H100:1", "connection": "west"},
)
# With an autoscaler, a full node does not show that an entry has no room.
MAY_GROW = {"config": {"kubernetes": {"autoscaler": "generic"}}, "job_config": {"fallback_seconds": 3}}


def deploy(world, version, **keys):
    return Task("proxied", server(envs={"VERSION": version}, **SMALL, **keys), namespace=world.home.namespace)


def test_a_server_takes_the_first_entry_that_fits_and_keeps_it_while_it_is_healthy(world):
    release = hold_gpus(world.home, "node-1")
    assert deploy(world, "1", ordered=[H100, A100]).run()["resources"]["accelerators"] == "A100:1"
    release()
    again = deploy(world, "1", ordered=[H100, A100])
    assert again.run()["revision"] == 1
    assert any("nothing changes" in line for line in again.log)
    served = deploy(world, "2", ordered=[H100, A100]).run()
    assert (served["revision"], served["resources"]["accelerators"]) == (2, "A100:1")


def test_a_server_that_has_lost_its_node_takes_another_entry(world):
    assert deploy(world, "1", ordered=[H100, A100]).run()["resources"]["entry"] == 1
    world.home("cordon", "node-1")
    world.home("delete", "pods", "--all", "--grace-period=1")
    assert deploy(world, "1", ordered=[H100, A100]).run()["resources"]["entry"] == 2


def test_a_deferred_rollout_that_gets_no_node_goes_on_to_another_cluster(world):
    for kube, node in ((world.home, "node-1"), (world.west, "sandbox")):
        release = hold_gpus(kube, node)
    entries = [H100, WEST]
    job = Deferred(
        world, server(envs={"VERSION": "1"}, ordered=entries, **SMALL, **MAY_GROW), "entries_server"
    )
    job.wait_for("a pod got no node within fallback_seconds")
    release()
    assert job.summary()["resources"]["connection"] == "west"
    assert (world.home.names("deployments"), world.west.names("deployments")) == ([], ["web"])


def test_a_server_in_another_cluster_is_found_updated_and_deleted_there(world):
    class Sense(Task):
        kind = DeploymentSensor

    sensor = Sense("proxied", None, namespace=world.home.namespace, name="web")
    del sensor.arguments["spec"]
    sensing = sensor.start()
    sensor.wait_for_line("There is no Deployment")
    release = hold_gpus(world.home, "node-1")
    assert deploy(world, "1", ordered=[H100, WEST]).run()["resources"]["connection"] == "west"
    assert sensing.result(60)["resources"]["connection"] == "west"
    release()
    assert deploy(world, "2", ordered=[H100, WEST]).run()["revision"] == 2
    assert [row[0] for row in world.cli("serve", "status", *world.flags).rows] == ["NAME", "web"]
    with pytest.raises(SpecError, match="has no entry in the cluster of west, where web runs"):
        deploy(world, "3", **H100).run()
    KonduktorServeDeleteOperator(
        task_id="delete", name="web", konduktor_conn_id="proxied", namespace=world.home.namespace
    ).execute({})
    wait_until_nothing_is_left(world)
