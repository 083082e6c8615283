"""Set up what the benchmarks run on: a namespace in the sandbox, and a real Airflow."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from sandbox import airflow_home, lifecycle
from sandbox.layout import PROJECT, Layout
from tests.support.airflow_runs import Task
from tests.support.airflow_server import Airflow, running_airflow
from tests.support.kube import Kube

DAGS = Path(__file__).parent / "dags"
IMAGE = "busybox:1.37"


@contextmanager
def namespace() -> Iterator[Kube]:
    """Yield a client for a new namespace, starting the sandbox if it is not running."""
    with lifecycle.running(layout := Layout()), Kube(layout.kubeconfig).fresh_namespace() as kube:
        yield kube


def create(kube: Kube, objects: list[dict]) -> JobRef:
    """Create the objects that `render` returned, and return a reference to the JobSet, which is last."""
    for item in objects:
        item["metadata"]["namespace"] = kube.namespace
        created = kube.request("POST", f"{item['kind'].lower()}s", body=item).json()
    return JobRef.of(created)


def connections(kubeconfig: Path) -> dict[str, str]:
    """Return the variables that define the default connections of this provider and the Kubernetes one."""
    extra = {"kube_config_path": str(kubeconfig)}
    return {
        f"AIRFLOW_CONN_{kind.upper()}_DEFAULT": json.dumps({"conn_type": kind, "extra": extra})
        for kind in ("konduktor", "kubernetes")
    }


@contextmanager
def airflow(kube: Kube, settings: Mapping[str, str] | None = None) -> Iterator[Airflow]:
    """Run an Airflow with the benchmarks' DAGs, and yield it once its triggerers are up."""
    env = connections(kube.kubeconfig) | airflow_home.offline(kube.kubeconfig) | {"PYTHONPATH": str(PROJECT)}
    # `KubernetesPodOperator`'s trigger fails if KUBECONFIG is set and its connection also names a file.
    env |= {"KUBECONFIG": ""} | dict(settings or {})
    with (
        tempfile.TemporaryDirectory(prefix="konduktor-bench-") as home,
        running_airflow(Path(home), kube.kubeconfig, dags=DAGS, settings=env) as server,
    ):
        server.wait_for_triggerers()
        yield server


def run(server: Airflow, kube: Kube, dag_id: str, /, **conf: object) -> tuple[Task, float]:
    """Run the DAG's only task, and return the task and its duration in seconds as Airflow recorded it."""
    task = server.start(dag_id, kube, **conf).task()
    assert task.wait(seconds=3600) == "success", "\n".join(line[:300] for line in task.log()[-40:])
    # If the peer's trigger fails, its worker takes over, and the duration is not that of a deferred task.
    failed = any(b'"error_detail"' in file.read_bytes() for file in task.files(source=".trigger.*"))
    assert not failed, "\n".join(line[:300] for line in task.log(source=".trigger.*")[-40:])
    query = "select extract(epoch from end_date - start_date) from task_instance where run_id = %s"
    [(seconds,)] = server.database(query, task.run.run_id)
    return task, float(seconds)
