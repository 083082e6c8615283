"""Tests render_dag and fake_cluster by calling them as a user's own tests would."""

import shutil
import subprocess

import pytest
from airflow.sdk import DAG, task

from airflow_provider_konduktor import KonduktorLaunchOperator, SpecError
from airflow_provider_konduktor.testing import render_dag
from sandbox import airflow_home
from sandbox.layout import PROJECT
from tests.support.docs import blocks, is_test, save_files

SPEC = """
run: a
num_nodes: {{ params.nodes }}
resources: {image_id: '{{ params.image }}', accelerators: 'H100:2'}
"""
THEIRS = """
import pytest
from airflow_provider_konduktor import ClusterError, KonduktorHook, OOMKilled

def states(run):
    return {(each.task_id, each.map_index): each for each in run.get_task_instances()}

def test_a_sweep_with_a_failure():
    def train(job):
        return {"0.1": OOMKilled}.get(job.envs["RATE"], {"accuracy": float(job.envs["RATE"])})

    with fake_cluster({"train": train}) as rendered:
        tasks = states(DagBag().dags["sweep"].test())
    assert sorted(rendered) == ["train[0]", "train[1]", "train[2]"]
    assert tasks["train", 1].xcom_pull("train", key="failure", map_indexes=1)["kind"] == "OOMKilled"
    assert tasks["best", -1].xcom_pull("best")["rate"] == 10000

def test_a_sensor_and_what_is_not_faked():
    results = {"wait": lambda job: {"accuracy": job.num_nodes}, "mistyped": 1}
    with pytest.warns(match="results for mistyped"), fake_cluster(results):
        tasks = states(DagBag().dags["launch_then_sense"].test())
        with pytest.raises(ClusterError, match="fakes only launches"):
            KonduktorHook().list_jobs()
    assert tasks["wait", -1].xcom_pull("wait", key="result.accuracy") == 1
    assert tasks["delete", -1].state == "success"

def test_a_server_and_a_function():
    with fake_cluster({"train": {"accuracy": 1}, "measure": [[0, 1]], "fit": {"slope": 3}}) as rendered:
        DagBag().dags["retrain_and_serve"].test()
        fit = states(DagBag().dags["train_a_function"].test())["fit", -1]
    assert rendered["serve"].envs["MODEL"].startswith("s3://fake-bucket/outputs/line-")
    assert rendered["ask"].envs["ENDPOINT"] == "http://line.default.svc:8000"
    assert fit.xcom_pull("fit", key="slope") == 3

def test_a_canary():
    with fake_cluster({"train": {"loss": 0.1}}) as rendered:
        tasks = states(DagBag().dags["release_a_model"].test(mark_success_pattern="approve"))
    assert rendered["judge"].envs["ENDPOINT"] == "http://chat-canary.default.svc:8000"
    assert tasks["promote", -1].xcom_pull("promote", key="endpoint") == "http://chat.default.svc:8000"
    assert tasks["abort", -1].state == "success"
"""


def test_render_dag_renders_each_instance_of_a_mapped_task():
    with DAG("d", params={"nodes": 1, "image": "a"}, default_args={"namespace": "ml"}) as dag:
        listed = task(lambda: None, task_id="listed")()
        KonduktorLaunchOperator.partial(task_id="typed", spec=SPEC).expand(
            envs=[{"A": "$1"}, {"A": "{{ 2 }}"}]
        )
        KonduktorLaunchOperator.partial(task_id="pulled", spec=SPEC).expand(envs=listed)
        KonduktorLaunchOperator.partial(task_id="kwargs").expand_kwargs([{"spec": SPEC}])
        KonduktorLaunchOperator.partial(task_id="unknown", spec=SPEC).expand_kwargs(listed)
    found = render_dag(dag, {"params": {"nodes": 3}})
    assert list(found) == ["typed[0]", "typed[1]", "pulled[0]", "kwargs[0]", "unknown[0]"]
    assert [found[f"typed[{index}]"].envs["A"] for index in (0, 1)] == ["$1", "2"]
    each = found["pulled[0]"]
    assert (each.num_nodes, each.gpus, each.image, each.objects[-1]["metadata"]["namespace"]) == (
        3,
        6,
        "a",
        "ml",
    )


def test_render_dag_accepts_values_for_xcoms_that_a_placeholder_cannot_replace():
    with DAG("d", params={"nodes": 1, "image": "a"}) as dag:
        plan = task(lambda: None, task_id="plan")()
        KonduktorLaunchOperator(task_id="a", spec=SPEC, overrides={"num_nodes": plan["nodes"]})
        KonduktorLaunchOperator.partial(task_id="b", spec=SPEC).expand(queue_timeout=plan)
    with pytest.raises(SpecError, match=r"(?s)^d\.a: .* in context or xcoms.*\nd\.b: .* in context or xcoms"):
        render_dag(dag)
    found = render_dag(dag, xcoms={("plan", "nodes"): 4, "plan": [1, 2]})
    assert {label: each.num_nodes for label, each in found.items()} == {"a": 4, "b[0]": 1, "b[1]": 1}


def test_render_dag_reports_every_tasks_problem():
    with DAG("d") as dag:
        KonduktorLaunchOperator(task_id="a", spec="missing.yaml")
        KonduktorLaunchOperator(task_id="b", spec={"run": "a"})
        task.konduktor(task_id="c")(lambda text: None)("{{ params.typo }}")
    with pytest.raises(SpecError) as caught:
        render_dag(dag)
    a, b, c = str(caught.value).split("\nd.")
    assert a.startswith("d.a: missing.yaml: cannot read")
    assert ("image_id is required" in b, "no connection named konduktor_default" in b) == (True, True)
    assert c.startswith("c: The argument '{{ params.typo }}' cannot be rendered")


def test_the_tests_in_the_guide_and_tests_of_the_example_dags_pass(tmp_path):
    save_files("getting-started", dags := tmp_path / "dags")
    shutil.copytree(PROJECT / "example_dags/tasks", dags / "tasks", dirs_exist_ok=True)
    for name in ("sweep", "launch_then_sense", "retrain_and_serve", "train_a_function"):
        shutil.copy(PROJECT / f"example_dags/{name}.py", dags)
    shutil.copytree(
        PROJECT / "example_dags/release", dags / "release", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(PROJECT / "example_dags/.airflowignore", dags)
    documented = filter(is_test, blocks("writing-dags", "python"))
    (tmp_path / "test_theirs.py").write_text("\n".join([*documented, THEIRS]))
    airflow_home.migrate(own := airflow_home.variables(tmp_path / "home", dags, {}))
    command = [airflow_home.BIN / "pytest", "-q", "--tb=short", "test_theirs.py"]
    variables = airflow_home.environment(own | {"PYTEST_ADDOPTS": ""})
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, "6 passed" in done.stdout) == (0, True), done.stdout[-8000:]
