"""Tests for @task.konduktor under a real Airflow."""

import pytest

from tests.support.airflow_server import DAGS

pytestmark = pytest.mark.slow


def test_arguments_and_return_values_arrive_and_failures_give_their_cause(airflow, kube):
    run = airflow.start("functions", kube)
    gather, unsendable, divide = map(run.task, ("gather", "unsendable", "divide"))
    assert gather.wait() == "success"
    xcoms = gather.xcoms()
    value = {"echoes": [["{{ 6 * 7 }}", "42"]], "rank": "0", "run": run.run_id, "airflow": None}
    assert (xcoms["return_value"], xcoms["echoes"]) == (value, value["echoes"])
    assert (xcoms["job.num_nodes"], xcoms["job.namespace"]) == (2, kube.namespace)
    assert sorted(gather.output()) == ["[rank 0] called on 0", "[rank 1] called on 1"]
    assert run.task("echo", 0).xcoms()["job.namespace"] == kube.namespace

    assert (unsendable.wait(), unsendable.record()["try_number"]) == ("failed", 1)
    assert unsendable.error().startswith("ResultError: ")
    assert unsendable.error().endswith("must suit JSON: it holds a value of the type object.")

    assert divide.wait() == "failed"
    line = (DAGS / "functions.py").read_text().splitlines().index("        return 1 / by") + 1
    error = " ".join(divide.error().split())
    assert f'functions.py", line {line}, in divide return 1 / by' in error
    assert "ZeroDivisionError: division by zero" in error
