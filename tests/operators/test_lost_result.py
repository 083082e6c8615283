"""Tests that a task gets its result although rank 0's finished pod was deleted while nothing watched."""

from sandbox.waiting import wait_until
from tests.support.jobs import task
from tests.support.training import Launch


def test_the_result_comes_from_the_bucket_with_its_secrets_masked(kube, s3, connection):
    bucket = {"bucket": s3.url, "storage_conn_id": connection(**s3.connection)}
    conn_id = connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace, **bucket)
    run = 'echo "{\\"loss\\": 0.5, \\"token\\": \\"$TOKEN\\"}" > $KONDUKTOR_OUTPUT_DIR/result.json'
    launch = Launch(conn_id, task(run, secrets={"TOKEN": "a-long-secret-value"}), wait_for_completion=False)
    launch.run()
    wait_until(lambda: kube.get("jobsets")[0].get("status", {}).get("terminalState"), "the job to end")
    kube.request("DELETE", "pods")
    wait_until(lambda: not kube.names("pods"), "the pod to go")
    launch.arguments["wait_for_completion"] = True
    assert launch.run()["result"] == {"loss": 0.5, "token": "***"}
    assert launch.lines("The result was read from the job's outputs instead.")
