"""Tests that every example renders.

The GPU examples are never run, so their only other check is that the API server accepts their objects.
"""

import runpy

import pytest
from airflow.sdk import DAG
from airflow.sdk.definitions._internal.contextmanager import DagContext

from airflow_provider_konduktor.testing import render_dag
from sandbox.layout import PROJECT


@pytest.fixture
def rendered(monkeypatch):
    def rendered(name):
        made = []
        monkeypatch.setattr(DAG, "__enter__", lambda dag: made.append(dag) or DagContext.push(dag) or dag)
        runpy.run_path(str(PROJECT / "example_dags" / name))
        return {task: each for dag in made for task, each in render_dag(dag).items()}

    monkeypatch.setenv("AIRFLOW_CONN_KONDUKTOR_BUCKET", "konduktor://?bucket=s3://models")
    return rendered


EXAMPLES = PROJECT / "example_dags"
NAMES = [
    str(each.relative_to(EXAMPLES))
    for each in (*EXAMPLES.glob("*.py"), *EXAMPLES.glob("trainers/*.py"), *EXAMPLES.glob("release/*.py"))
]


@pytest.mark.parametrize("name", sorted(NAMES))
def test_it_renders_with_no_warning(name, rendered):
    tasks = rendered(name)
    assert bool(tasks) == (name != "maintenance.py")
    assert [warning for each in tasks.values() for warning in each.warnings] == []


def test_the_api_server_accepts_the_gpu_examples(kube, rendered):
    [job], [server] = (rendered(f"gpu/{name}.py").values() for name in ("all_reduce", "serve_vllm"))
    assert (job.num_nodes, job.gpus, job.envs["PET_NPROC_PER_NODE"]) == (2, 16, "8")
    # The name of a fast network device depends on the cluster, so the example asks for none.
    [warning] = job.warnings
    assert "asks for no InfiniBand or EFA device" in warning
    assert (server.gpus, server.envs["MODEL"], server.warnings) == (1, "Qwen/Qwen2.5-7B-Instruct", [])
    assert [kube.accepts(each) for each in (*job.objects, *server.objects)] == [True] * 8
