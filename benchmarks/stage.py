"""What benchmarks run on: the sandbox, and a real Airflow beside it."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from sandbox import airflow_home, lifecycle
from sandbox.layout import PROJECT, Layout
from tests.support.airflow_server import Airflow, Task, running_airflow
from tests.support.kube import Kube

DAGS = Path(__file__).parent / "dags"
IMAGE = "busybox:1.37"


@contextmanager
def namespace() -> Iterator[Kube]:
    with lifecycle.running(layout := Layout()), Kube(layout.kubeconfig).fresh_namespace() as kube:
        yield kube


def create(kube: Kube, objects: list[dict]) -> JobRef:
    """Those that `render` gives."""
    for item in objects:
        item["metadata"]["namespace"] = kube.namespace
        made = kube.request("POST", f"{item['kind'].lower()}s", body=item).json()
    return JobRef.of(made)


def connections(kubeconfig: Path) -> dict[str, str]:
    """One for our tasks and one for the peer's."""
    extra = {"kube_config_path": str(kubeconfig)}
    return {
        f"AIRFLOW_CONN_{kind.upper()}_DEFAULT": json.dumps({"conn_type": kind, "extra": extra})
        for kind in ("konduktor", "kubernetes")
    }


@contextmanager
def airflow(kube: Kube, settings: Mapping[str, str] | None = None) -> Iterator[Airflow]:
    own = connections(kube.kubeconfig) | airflow_home.offline(kube.kubeconfig) | {"PYTHONPATH": str(PROJECT)}
    # `KubernetesPodOperator`'s trigger fails if this is set beside a connection that names a file.
    own |= {"KUBECONFIG": ""} | dict(settings or {})
    with (
        tempfile.TemporaryDirectory(prefix="konduktor-bench-") as home,
        running_airflow(Path(home), kube.kubeconfig, dags=DAGS, settings=own) as server,
    ):
        server.wait_for_triggerers()
        yield server


def run(server: Airflow, kube: Kube, dag_id: str, /, **conf: object) -> tuple[Task, float]:
    """Run the DAG's one task. Returns it, and the seconds from its start to its end by Airflow's record."""
    task = server.start(dag_id, kube, **conf).task()
    assert task.wait(seconds=3600) == "success", "\n".join(line[:300] for line in task.log()[-40:])
    # The peer's worker takes over from a trigger that fails, and then its time is not a deferred task's.
    failed = any(b'"error_detail"' in file.read_bytes() for file in task.files(source=".trigger.*"))
    assert not failed, "\n".join(line[:300] for line in task.log(source=".trigger.*")[-40:])
    query = "select extract(epoch from end_date - start_date) from task_instance where run_id = %s"
    [(seconds,)] = server.database(query, task.run.run_id)
    return task, float(seconds)
