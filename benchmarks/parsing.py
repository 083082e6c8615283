"""The CPU that it takes to import an operator and build it, above that for importing `airflow.sdk`."""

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
    # The first turn writes the bytecode.
    _, *turns = [(_milliseconds(OURS), _milliseconds(PEER)) for _ in range(RUNS + 1)]
    ours, peer = zip(*turns, strict=True)
    name = "CPU to import the operator and build it"
    yield Figure(name, "ms", ours, "`KubernetesPodOperator`", peer, goal=1 / 20)


def _milliseconds(side: dict[str, str]) -> float:
    output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(**side)], text=True)
    return float(output.split()[-1])
