"""Tests what KonduktorLaunchOperator does with no cluster: argument checks, DAG parsing and dry runs."""

import re
import subprocess
import sys

import pytest
import yaml
from airflow.sdk import DAG, task

from airflow_provider_konduktor import JobSetTrigger, KonduktorLaunchOperator, SpecError

SPEC = """
num_nodes: {{ params.nodes }}
run: echo {{ run_id }} {{ macros.ds_add(ds, 1) }} {{ ti.xcom_pull(task_ids="a")["b"] }}
resources:
  labels: {run: "{{ run_id }}"}
"""


def shown(capsys):
    text = capsys.readouterr().out
    secret, *_, jobset = yaml.safe_load_all(text[text.index("apiVersion") :])
    return secret, jobset, jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


def test_dry_run_prints_the_objects_with_placeholders_for_what_only_a_run_knows(capsys, connection):
    with DAG("dry", params={"nodes": 3}):
        operator = KonduktorLaunchOperator(
            task_id="Train",
            spec=SPEC,
            envs={"FROM_XCOM": task(lambda: 1, task_id="a")()},
            konduktor_conn_id=connection(
                image="python:3.12-slim", namespace="ml", kube_config_path="/missing"
            ),
        )
    for context, run_id in ((None, "known-at-run-time"), ({"run_id": "given"}, "given")):
        operator.dry_run(context)
        secret, jobset, job = shown(capsys)
        [container] = job["template"]["spec"]["containers"]
        assert secret["stringData"]["run.sh"].startswith(f"echo {run_id} ")
        assert (jobset["metadata"]["name"][:6], jobset["metadata"]["namespace"]) == ("train-", "ml")
        assert (job["parallelism"], container["image"]) == (3, "python:3.12-slim")
        assert {"name": "FROM_XCOM", "value": "known-at-run-time"} in container["env"]


def test_dry_run_works_with_no_dag_and_no_connection(capsys):
    KonduktorLaunchOperator(task_id="t", spec={"run": "true", "resources": {"image_id": "a"}}).dry_run()
    assert "# Shown without the connection's defaults." in capsys.readouterr().out


def test_dry_run_uses_a_templates_default_and_asks_for_run_time_values_it_must_compute_with(capsys):
    def dry_run(nodes):
        spec = f"run: a\nresources: {{image_id: a}}\nnum_nodes: {{{{ {nodes} }}}}\n"
        KonduktorLaunchOperator(task_id="t", spec=spec).dry_run()

    dry_run("dag_run.conf.get('nodes', 2)")
    assert shown(capsys)[2]["parallelism"] == 2
    for nodes in ("dag_run.conf.nodes | int", "ti.try_number + 1", "dag_run.conf | tojson"):
        with pytest.raises(SpecError, match="Pass it to dry_run"):
            dry_run(nodes)


def test_dry_run_still_finds_a_misspelt_name():
    with pytest.raises(SpecError, match="spec:2: Jinja: 'prams' is undefined"):
        KonduktorLaunchOperator(task_id="t", spec="run: a\nnum_nodes: {{ prams.n }}\n").dry_run()


@pytest.mark.parametrize(
    "arguments",
    [
        {"log_ranks": 0},
        {"log_ranks": "0"},
        {"log_ranks": [-1]},
        {"queue_timeout": "1h"},
        {"on_finish_action": "delete_pod"},
    ],
)
def test_a_bad_argument_is_named_when_the_dag_is_parsed(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        KonduktorLaunchOperator(task_id="t", spec="task.yaml", **arguments)


def test_parsing_a_dag_reads_no_file_and_loads_no_client():
    script = """
import sys
from airflow.sdk import DAG, task
before = set(sys.modules)
from airflow_provider_konduktor import JobSetSensor, KonduktorLaunchOperator
from airflow_provider_konduktor import JobSetDeleteOperator, KonduktorCleanupOperator
from airflow_provider_konduktor import DeploymentSensor, KonduktorServeDeleteOperator, KonduktorServeOperator
from airflow_provider_konduktor import GpuLabelOperator, KonduktorCheckOperator, NodeHealthOperator
from airflow_provider_konduktor import JobSetFinishedTrigger, finished_jobs, plugin
JobSetFinishedTrigger().serialize()
with DAG("d"):
    task.konduktor(spec="missing.yaml")(finished_jobs)({})
    KonduktorCheckOperator(task_id="k") >> GpuLabelOperator(task_id="g") >> NodeHealthOperator(task_id="h")
    KonduktorServeOperator(task_id="v", spec="missing.yaml") >> DeploymentSensor(task_id="w", name="n")
    KonduktorServeDeleteOperator(task_id="x", name="n")
    JobSetDeleteOperator(task_id="d", name="n") >> KonduktorCleanupOperator(task_id="c")
    KonduktorLaunchOperator(task_id="t", spec="missing.yaml") >> JobSetSensor(task_id="s", name="n")
heavy = ("kubernetes", "aiohttp", "airflow.api_fastapi.core_api.security")
heavy += tuple(f"airflow_provider_konduktor.{name}" for name in ("_core.spec", "_core.jobs", "ui"))
print([name for name in set(sys.modules) - before if name.startswith(heavy)])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[]"


def test_the_triggers_serialized_form_does_not_change():
    stored = (
        "airflow_provider_konduktor.triggers.jobset.JobSetTrigger",
        {
            "name": "train-1",
            "namespace": "ml",
            "konduktor_conn_id": "konduktor_default",
            "uid": "u",
            "log_ranks": [0],
            "queue_timeout": None,
            "startup_timeout": 3600,
            "min_seconds": 10,
        },
    )
    assert JobSetTrigger(**stored[1]).serialize() == (stored[0], stored[1] | {"owns_job": False})


def test_a_pull_from_a_task_that_is_not_upstream_gets_a_warning(capsys):
    pulls = """
run: |
  {{ ti.xcom_pull(task_ids=["far", "near", "beside"]) }} {{ task_instance.xcom_pull(params.name) }}
  {{ ti.xcom_pull("elsewhere", dag_id="other") }} {{ ti.xcom_pull("earlier", include_prior_dates=true) }}
resources: {image_id: a}
"""
    with DAG("pulls", params={"name": "misspelt"}):
        far, near, _, formatted = (
            task(lambda: 1, task_id=name)() for name in ("far", "near", "beside", "formatted")
        )
        operator = KonduktorLaunchOperator(task_id="t", spec=pulls, envs={"A": f"{formatted}/x"})
        far >> near >> operator
    operator.dry_run()
    assert re.findall(r"# A template pulls an XCom from (\w+), (\w+)", capsys.readouterr().out) == [
        ("beside", "which"),
        ("formatted", "which"),
        ("misspelt", "and"),
    ]
