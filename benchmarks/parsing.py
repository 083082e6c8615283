"""Measure the CPU time to import and construct an operator, once `airflow.sdk` is imported."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.figures import Figure

RUNS = 9
SCRIPT = """
import time
from airflow.sdk import DAG, BaseOperator
began = time.process_time()
from {module} import {name}
with DAG("train"):
    {name}(task_id="train", {arguments})
print(1000 * (time.process_time() - began))
"""
OURS = {
    "module": "airflow_provider_konduktor.operators.launch",
    "name": "KonduktorLaunchOperator",
    "arguments": "spec='train.yaml'",
}
PEER = {
    "module": "airflow.providers.cncf.kubernetes.operators.pod",
    "name": "KubernetesPodOperator",
    "arguments": "image='busybox'",
}


def figures() -> Iterator[Figure]:
    # The first run is discarded, because it writes the bytecode.
    _, *pairs = [(_import_milliseconds(OURS), _import_milliseconds(PEER)) for _ in range(RUNS + 1)]
    ours, peer = zip(*pairs, strict=True)
    name = "CPU to import the operator and build it"
    yield Figure(name, "ms", ours, "`KubernetesPodOperator`", peer, goal=1 / 20)


def _import_milliseconds(operator: dict[str, str]) -> float:
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(**operator)], text=True)
    return float(output.split()[-1])
