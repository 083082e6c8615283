"""Tests servers that the released version made."""

import json

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from sandbox.waiting import wait_until
from tests.support.released import run_as_released
from tests.support.servers import BETTER, HELD, SERVE, Promote, Task, server

pytestmark = pytest.mark.slow

DEPLOY = """
from types import SimpleNamespace

class Store(dict):
    def set(self, key, value, retention=None):
        self[key] = value

ti = SimpleNamespace(**given["ti"], xcom_push=lambda *_, **__: None)
operator = provider.KonduktorServeOperator(task_id="serve", **given["arguments"])
operator.execute({"ti": ti, "task": operator, "task_state_store": (store := Store())})
json.dump(store, open("store.json", "w"))
"""


@pytest.fixture
def deploy_as_released(site, tmp_path):
    """Return a function that runs a task's first try with the released code, and returns the task."""

    def deploy(version, run=SERVE, **arguments):
        task = Task(site.conn_id, server(run, {"min_replicas": 2}), envs={"VERSION": version}, **arguments)
        task.ti.try_number = 1
        ti = {key: value for key, value in vars(task.ti).items() if key != "xcom_push"}
        old_arguments = {key: value for key, value in task.arguments.items() if key != "watch_seconds"}
        run_as_released(tmp_path, DEPLOY, {"ti": ti, "arguments": old_arguments})
        task.store.update(json.loads((tmp_path / "store.json").read_text()))
        return task

    return deploy


def test_its_version_is_compared_gets_a_canary_and_can_be_restored(site, deploy_as_released):
    deploy_as_released("one", metadata={"accuracy": 0.7})
    deploy_as_released("two", f"true; {SERVE}", metadata={"accuracy": 0.8})
    assert site.history() == [(2, "serving")]
    with pytest.raises(AirflowSkipException):
        site.deploy("worse", metadata={"accuracy": 0.75}, **BETTER)
    canary = site.task("three", serving={"min_replicas": 2}, metadata={"accuracy": 0.9}, canary=30, **BETTER)
    assert site.answers(canary.run()["endpoint"]) == {"three"}
    canary.then(Promote).run()
    assert site.history() == [(3, "serving"), (2, "kept")]
    assert site.kube.names("poddisruptionbudgets") == ["web-pdb"]

    assert site.roll_back()["metadata"] == {"accuracy": 0.8}
    site.wait_for_answer("two")
    site.roll_back(to=3)
    site.wait_for_answer("three")


def test_its_rollout_is_adopted_and_is_not_brought_back_by_a_clear(site, deploy_as_released):
    deploy_as_released("one")
    task = deploy_as_released("two", HELD, retries=1, wait_for_completion=False)
    task.arguments["wait_for_completion"] = True
    waiting = task.start()
    task.wait_for_line("Adopting the rollout")

    def is_done():
        for name in site.pod_names():
            site.shell(name, "touch /konduktor/output/go")
        return waiting.done()

    wait_until(is_done, "the rollout", every=0.5)
    assert waiting.result()["revision"] == 2
    assert site.history() == [(2, "serving"), (1, "kept")]
    site.roll_back()
    site.wait_for_answer("one")
    task.ti.max_tries += 1
    with pytest.raises(AirflowSkipException, match="this version was rolled back"):
        task.run()
