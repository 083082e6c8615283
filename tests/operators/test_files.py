"""Tests manifests, pipelines and configuration under a real scheduler."""

import pytest

from tests.support.jobs import HOLD, Pods

pytestmark = pytest.mark.slow


def test_a_manifest_with_no_labels_is_adopted_and_stopped_as_a_task_file_is(airflow, sandbox):
    def scenario(kube, mode):
        task = airflow.start(f"theirs_{mode}", kube, run=f"echo started; {HOLD}").task()
        for rank in range(2):
            task.wait_for_line(f"[rank {rank}] started")
        [jobset] = kube.get("jobsets")
        if mode == "deferred":
            task.mark("failed")
        else:
            task.kill_worker()
            task.wait_for_line("Adopting JobSet", attempt=2)
            assert kube.names("jobsets") == [jobset["metadata"]["name"]]
            Pods(kube, "driver").release(0)
            assert task.wait(attempt=2) == "success"
            assert task.xcoms()["uid"] == jobset["metadata"]["uid"]
        kube.wait_until_empty()

    sandbox.run_in_namespaces(scenario, ["deferred", "worker"])


def test_a_pipeline_and_a_literal_file_run_and_provision_timeout_is_enforced(airflow, kube):
    text = "$(RANK) $$ {{ 7 }}: 'a.yaml"
    run = airflow.start("pipeline", kube, text=text)
    waiting = airflow.start(
        "provisioning", kube, overrides={"config": {"kubernetes": {"provision_timeout": 3}}}
    )
    assert run.wait() == "success"
    first, second = run.task("steps.first"), run.task("steps.second")
    assert second.output() == [f"[rank 0] from the first, {text}, {text}"]
    assert run.task("braces").output() == [f"[rank 0] {{{{.Id}}}} {text} train.sh"]
    assert [line for line in first.log() if " is ignored" in line] == [
        "tasks/steps.yaml:4: resources.cloud is ignored: the connection decides where the job runs."
    ]
    [warning] = [line for line in second.log() if "pulls an XCom" in line]
    assert warning.startswith("A template pulls an XCom from aside, which is not upstream of steps.second")
    assert "from the first" in first.record()["rendered_fields"]["spec"]

    assert waiting.task().wait() == "failed"
    assert "got no node within queue_timeout (3 s)" in waiting.task().error()
