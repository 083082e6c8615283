"""Tests NodeHealthOperator, with kernel lines from a file, dmesg or a log store."""

import json
import time

import pytest

from airflow_provider_konduktor import NodeHealthOperator, SpecError
from sandbox import images
from tests.support.nodes import FAULTY, GPU, OFF_THE_BUS, REAL, XID_13, XID_48, XID_79
from tests.support.proxy import running_proxy

KERNEL = {"job": "kernel"}


@pytest.fixture
def check_health(nodes):
    acting = {"kernel_log_file": str(nodes.kernel_log), "taint": True, "max_share": 1}
    return lambda fields=(), **arguments: nodes.run(NodeHealthOperator, fields, **acting | arguments)


@pytest.fixture
def proxy_to_nodes(nodes):
    with running_proxy(nodes.account.kubeconfig) as proxy:
        yield proxy


def check_from_store(nodes, fields):
    """Run the operator on the kernel lines in the connection's log store, with a node test that passes."""
    return nodes.run(
        NodeHealthOperator, fields, kernel_log_stream=KERNEL, taint=True, max_share=1, test="true"
    )


def kernel_lines(store, node_lines, stream=KERNEL):
    store.put([(time.time_ns(), line, stream | {store.names[3]: node}) for node, line in node_lines])


@pytest.mark.slow
def test_it_taints_only_if_asked_and_many_application_errors_hide_no_fault(nodes, check_health):
    nodes.add("down")
    nodes.write_kernel_log(
        XID_48, "Linux version 6.8.0-45-generic", XID_79, *[XID_13] * 30_000, "usb 1-1: new device"
    )
    before, run = nodes.get(), check_health(taint=False)
    assert (run.error, run.found) == (None, {"faulty": {REAL: [OFF_THE_BUS]}, "skipped": ["down"]})
    assert (
        f"{REAL} has errors that only need the application to start again: Xid 13 on 0000:cb:00." in run.log
    )
    assert (nodes.get()["spec"], nodes.get()["metadata"]["annotations"]) == (
        before["spec"],
        before["metadata"]["annotations"],
    )
    assert check_health(ignore=["Xid 79"]).found == {"healthy": [REAL], "skipped": ["down"]}
    assert nodes.tainted() == []
    nodes.wait_until_probes_deleted()


@pytest.mark.slow
def test_with_no_file_it_reads_dmesg(nodes, monkeypatch):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__HELPER_IMAGE", images.CUDA)
    assert nodes.run(NodeHealthOperator, count=["Xid 31"]).found == {
        "faulty": {REAL: ["Xid 31 on 0000:3b:00"]}
    }


@pytest.mark.slow
def test_a_taint_is_lifted_only_by_a_clean_test_with_every_gpu_and_old_lines_do_not_bring_it_back(
    nodes, check_health, proxy_to_nodes
):
    theirs = {"key": "example.com/pool", "effect": "NoSchedule"}
    nodes.kube.patch("node", REAL, {"spec": {"taints": [theirs]}})
    nodes.write_kernel_log(XID_79)
    assert check_health(test="true").found == {"faulty": {REAL: [OFF_THE_BUS]}, "tainted": [REAL]}
    assert (nodes.tainted(), nodes.record()["cause"]) == ([REAL], OFF_THE_BUS)
    assert check_health(test='x=$(echo slow); echo "$x $(($$ > 0))"; exit 3').found == {
        "still_tainted": {REAL: "Its test did not pass: it ended with exit code 3: slow 1"}
    }
    nodes.write_kernel_log(XID_48)
    assert check_health(test="true").report["still_tainted"] == {REAL: "It has a new fault."}
    jobs = []
    proxy_to_nodes.answer = lambda request: jobs.extend(nodes.kube.get("jobs") * (request.method == "DELETE"))
    assert check_health({"kube_config_secret": proxy_to_nodes.config}, test="nvidia-smi -L").found == {
        "lifted": [REAL]
    }
    pods = [each["spec"]["template"]["spec"] for each in jobs]
    assert {each["containers"][0]["resources"]["limits"].get(GPU) for each in pods} == {None, "8"}
    assert nodes.get()["spec"]["taints"] == [theirs]
    assert check_health().found == {"healthy": [REAL]}
    nodes.wait_until_probes_deleted()


@pytest.mark.slow
def test_a_node_test_that_triggers_a_fault_again_leaves_the_taint(nodes, loki, proxy_to_nodes):
    fields = loki.fields | {"kube_config_secret": proxy_to_nodes.config}
    kernel_lines(loki, [(REAL, XID_79)])
    assert check_from_store(nodes, fields).report["tainted"] == [REAL]
    proxy_to_nodes.answer = lambda request: kernel_lines(loki, [(REAL, XID_48)] * (request.method == "POST"))
    run = check_from_store(nodes, fields)
    assert run.report["still_tainted"][REAL].startswith("Its test triggered Xid 48")
    assert (nodes.tainted(), nodes.record()["cause"][:6]) == ([REAL], "Xid 48")


@pytest.mark.slow
def test_a_person_may_lift_our_taint_and_we_never_lift_theirs(nodes, loki):
    kernel_lines(loki, [(REAL, XID_79)])
    assert check_from_store(nodes, loki.fields).found["tainted"] == [REAL]
    nodes.kube.patch("node", REAL, {"spec": {"taints": None}})
    assert check_from_store(nodes, loki.fields).found == {"healthy": [REAL]}
    nodes.kube.patch("node", REAL, {"spec": {"taints": [FAULTY]}})
    run = check_from_store(nodes, loki.fields)
    assert run.found == {"still_tainted": {REAL: "Its taint is someone else's."}}
    assert nodes.get()["spec"]["taints"] == [FAULTY]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["victoria", "loki"])
def test_it_never_taints_more_than_max_share_and_reads_only_the_kernels_stream(nodes, request, kind):
    store = request.getfixturevalue(kind)
    for number in range(6):
        nodes.add(f"gpu-{number}", gpus=0 if number == 1 else 8)
    nodes.add("theirs", taints=[FAULTY])
    kernel_lines(store, [("gpu-0", XID_13), *((f"gpu-{number}", XID_79) for number in (1, 2, 3))])
    kernel_lines(store, [("gpu-4", XID_79), ("gpu-4", "Linux version 6.8.0"), ("no-such-node", XID_79)])
    kernel_lines(store, [("gpu-5", XID_79)], {"job": "a-tenants-pod"})
    for newly in (["gpu-1", "gpu-2"], []):
        run = nodes.run(NodeHealthOperator, store.fields, kernel_log_stream=KERNEL, taint=True, max_share=0.4)
        assert (run.report["tainted"], run.report["held_back"]) == (newly, ["gpu-3"])
        assert run.report["healthy"] == ["gpu-0", "gpu-4", "gpu-5", REAL]
        assert run.error == "Faulty and still in use, since max_share allows no more taints: gpu-3."
        assert nodes.tainted() == ["gpu-1", "gpu-2", "theirs"]


@pytest.mark.slow
def test_a_taint_that_another_run_adds_meanwhile_is_kept_and_counted(nodes, loki, proxy_to_nodes):
    other, meddled = {"key": "example.com/other", "effect": "NoSchedule"}, []

    def meddle(request):
        if request.method == "PATCH" and not meddled:
            meddled.append(nodes.kube.patch("node", REAL, {"spec": {"taints": [other]}}))
            nodes.kube.patch("node", "rival", {"spec": {"taints": [FAULTY]}})

    nodes.add("rival")
    kernel_lines(loki, [(REAL, XID_79)])
    proxy_to_nodes.answer = meddle
    fields = loki.fields | {"kube_config_secret": proxy_to_nodes.config}
    run = nodes.run(NodeHealthOperator, fields, kernel_log_stream=KERNEL, taint=True, max_share=0.5)
    assert (run.report["held_back"], nodes.tainted(), nodes.get()["spec"]["taints"]) == (
        [REAL],
        ["rival"],
        [other],
    )
    run = nodes.run(NodeHealthOperator, fields, kernel_log_stream=KERNEL, taint=True, max_share=1)
    assert run.report["tainted"] == [REAL]


@pytest.mark.slow
def test_a_stores_lines_are_matched_to_the_current_nodes_and_count_once(nodes, loki):
    nodes.add("ip-1.ec2.internal", gpus=0)
    nodes.add("replaced")
    nodes.kube.post(
        "/api/v1/nodes",
        {"metadata": {"name": "sliced"}, "status": {"capacity": {"nvidia.com/mig-1g.10gb": "7"}}},
    )
    lines = [(name, f"[ 91.5] {XID_79}") for name in ("ip-1", "sliced.example.com", "ip-1.elsewhere")]
    kernel_lines(loki, lines)
    loki.put([(time.time_ns() - 7200 * 10**9, XID_79, KERNEL | {loki.names[3]: "replaced"})])
    run = check_from_store(nodes, loki.fields)
    assert (run.report["tainted"], run.report["healthy"]) == (
        ["ip-1.ec2.internal", "sliced"],
        ["replaced", REAL],
    )
    assert "nodes that are not checked: ip-1.elsewhere." in run.log
    kernel_lines(loki, lines)  # A collector that restarts sends the same lines again.
    run = check_from_store(nodes, loki.fields)
    assert run.report["faulty"] == {}
    assert run.report["still_tainted"]["ip-1.ec2.internal"] == "It offers no whole GPU to test."


@pytest.mark.slow
def test_a_node_that_is_deleted_while_it_is_read_is_skipped(nodes, proxy_to_nodes):
    def remove(request):
        if request.method == "POST":
            nodes.kube("delete", "node", "leaving", "--ignore-not-found")

    nodes.add("leaving", labels={"pool": "spot"}, ready=True)
    proxy_to_nodes.answer = remove
    fields = {"kube_config_secret": proxy_to_nodes.config}
    run = nodes.run(NodeHealthOperator, fields, node_selector="pool=spot", timeout=0.1)
    assert (run.error, run.found) == (None, {"skipped": ["leaving"]})


@pytest.mark.slow
def test_a_taint_that_a_person_lifts_during_a_test_is_not_restored_beyond_max_share(
    nodes, loki, proxy_to_nodes
):
    def meddle(request):
        if request.method == "POST":
            nodes.kube.patch("node", REAL, {"spec": {"taints": None}})
            kernel_lines(loki, [(REAL, XID_48)])

    fields = loki.fields | {"kube_config_secret": proxy_to_nodes.config}
    acting = {"kernel_log_stream": KERNEL, "taint": True, "test": "true"}
    kernel_lines(loki, [(REAL, XID_79)])
    assert nodes.run(NodeHealthOperator, fields, max_share=1, **acting).report["tainted"] == [REAL]
    proxy_to_nodes.answer = meddle
    assert list(nodes.run(NodeHealthOperator, fields, max_share=0, **acting).report["faulty"]) == [REAL]
    assert nodes.tainted() == []


@pytest.mark.slow
def test_a_log_that_cannot_be_read_is_never_taken_for_a_clean_one(nodes, check_health, loki):
    run = check_health(kernel_log_file="/no/such.log")
    assert (list(run.found), "/no/such.log is not a file" in run.error) == (["unread"], True)
    nodes.kube("label", "namespace", nodes.kube.namespace, "pod-security.kubernetes.io/enforce=baseline")
    assert "Use a namespace whose Pod Security level allows that." in check_health().error
    nodes.wait_until_probes_deleted()
    from_store = {"kernel_log_file": None, "kernel_log_stream": KERNEL}
    assert f"has no line with {json.dumps(KERNEL)}" in check_health(loki.fields, **from_store).error.replace(
        "'", '"'
    )
    loki.put([(time.time_ns(), XID_79, KERNEL | {"host": REAL})])
    assert "log_store_fields. Their fields are host, job." in check_health(loki.fields, **from_store).error
    run = check_health(loki.fields | {"log_store_fields": "node=host"}, **from_store)
    assert run.report["tainted"] == [REAL]
    with pytest.raises(SpecError, match="needs a connection with a log_store"):
        check_health(**from_store)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"taint": "False"}, "taint must be True or False"),
        ({"max_share": 25}, "max_share must be a number from 0 to 1"),
        ({"ignore": [79]}, 'ignore must be a list with names such as "Xid 63"'),
        ({"count": "Xid 63"}, "count must be a list"),
        ({"test": " "}, "test must be a shell command"),
        ({"timeout": None}, "timeout must be seconds above 0"),
        ({"kernel_log_stream": {}}, "kernel_log_stream must be fields with their values"),
        ({"kernel_log_stream": KERNEL, "kernel_log_file": "/a"}, "and not both"),
        ({"node_selector": {"pool": "a"}}, "node_selector must be text"),
    ],
)
def test_a_wrong_argument_is_refused_as_the_dag_is_parsed(arguments, message):
    with pytest.raises(ValueError, match=message):
        NodeHealthOperator(task_id="health", **arguments)
