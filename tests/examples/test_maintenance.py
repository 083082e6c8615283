"""Tests example_dags/maintenance.py, before and after a node's GPU fault."""

import pytest

from airflow_provider_konduktor import KonduktorHook
from sandbox import airflow_home
from sandbox.layout import PROJECT
from sandbox.waiting import wait_until
from tests.support.examples import dags_test
from tests.support.jobs import task
from tests.support.nodes import OFF_THE_BUS, REAL, XID_13, XID_79

pytestmark = pytest.mark.slow


def test_it_labels_a_node_and_taints_it_for_xid_79_but_not_for_xid_13(nodes, tmp_path):
    kube = nodes.kube
    nodes.account.grant(kube.namespace, "jobs")
    cluster = {"kube_config_path": str(nodes.account.kubeconfig), "namespace": kube.namespace}
    own = airflow_home.variables(tmp_path / "airflow", PROJECT / "example_dags", cluster)
    airflow_home.migrate(own)

    def hour(number):
        return dags_test(
            own, "maintenance", f"2026-01-01T0{number}:00", kernel_log_file=str(nodes.kernel_log)
        )

    for number in range(3):  # With four nodes, one taint stays within the limit of a quarter.
        nodes.add(f"down-{number}")
    nodes.write_kernel_log(XID_13, XID_79, XID_13)
    log = hour(1)
    assert nodes.new_labels()["skypilot.co/accelerator"] == "h100-80gb"
    assert (nodes.tainted(), nodes.record()["cause"]) == ([REAL], OFF_THE_BUS)
    assert f"{REAL} has errors that only need the application to start again: Xid 13" in log

    hook = KonduktorHook(nodes.conn_id())
    job = hook.launch(task("true", accelerators="H100:8", cpus="10m+", memory="1Mi+"))

    def pod_conditions():
        pods = kube.get("pods", f"--selector=jobset.sigs.k8s.io/jobset-name={job.name}")
        return pods and pods[0]["status"].get("conditions")

    [scheduled] = wait_until(pod_conditions, "the scheduler's decision")
    assert (scheduled["reason"], "4 node(s) had untolerated taint" in scheduled["message"]) == (
        "Unschedulable",
        True,
    )

    kube("taint", "node", REAL, "trainy.konduktor.ai/faulty-")
    nodes.write_kernel_log(XID_13)
    assert f"{REAL} has errors that only need the application to start again" in hour(2)
    assert nodes.tainted() == []
    assert hook.wait(job.name, timeout=180).state == "Completed"
    nodes.wait_until_probes_deleted()
