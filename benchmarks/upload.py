"""Measure two launches of a job with a workdir of 1 GiB, each in its own process."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figures import Figure
from sandbox import airflow_home, lifecycle
from sandbox.buckets import BUCKET, Buckets
from sandbox.layout import PROJECT, Layout

RESULT = "The result:"
# The JobSet is suspended, because only the upload is measured.
SUSPENDED = {"kubernetes": {"jobset_config": {"spec": {"suspend": True}}}}


@dataclass
class Launch:
    """The measurements of one launch.

    `extra_megabytes` is the peak memory above what the process used with the provider imported, but not yet
    boto3. `writes` counts PUT requests.
    """

    seconds: float
    extra_megabytes: float
    writes: int
    log: list[str]
    stored: object = None


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def launch(workdir: str) -> None:
    """Launch a job with `workdir`, and print the measurements as JSON for the parent process."""
    from airflow_provider_konduktor import KonduktorHook

    hook = KonduktorHook("konduktor_bucket")
    log, writes = [], []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name.startswith("urllib3"):
                writes.extend(re.findall('"PUT ', record.getMessage()))
            else:
                log.append(record.getMessage())

    hook._log = logging.getLogger("launch")
    for logger in (hook._log, logging.getLogger("urllib3.connectionpool")):
        logger.handlers, logger.propagate = [Recorder()], False
        logger.setLevel(logging.DEBUG)
    before, began = _megabytes("VmRSS"), time.perf_counter()
    job = hook.launch(
        {"run": "true", "workdir": workdir, "resources": {"image_id": "busybox:1.37"}, "config": SUSPENDED}
    )
    print(RESULT, json.dumps([time.perf_counter() - began, _megabytes("VmHWM") - before, len(writes), log]))
    hook.delete(job.name)


def measure(
    buckets: Buckets, bucket: str, kubeconfig: Path, namespace: str, stored: Callable[[], object] = dict
) -> list[Launch]:
    """Launch the same workdir twice, and return the measurements of both launches.

    `stored` is called after each launch, to record what the bucket holds.
    """
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder, "workdir")
        workdir.mkdir()
        for name, mebibytes in [("weights", 768), *((f"shard-{index}", 1) for index in range(256))]:
            with (workdir / name).open("wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(mebibytes))
        cluster = {"kube_config_path": str(kubeconfig), "namespace": namespace, "bucket": bucket}
        variables = airflow_home.with_a_bucket(buckets, cluster) | airflow_home.offline(kubeconfig)
        env = airflow_home.environment(variables | {"AIRFLOW_HOME": folder})
        launches = []
        for _ in range(2):
            output = subprocess.check_output(
                [sys.executable, "-m", "benchmarks.upload", workdir], env=env, cwd=PROJECT, text=True
            )
            line = output.partition(RESULT)[2].splitlines()[0]
            launches.append(Launch(*json.loads(line), stored()))
        return launches


def figures() -> Iterator[Figure]:
    with lifecycle.running(layout := Layout()):
        lifecycle.add(layout, "s3")
        launches = measure(
            Buckets.of(layout), f"s3://{BUCKET}/{uuid.uuid4().hex}", layout.kubeconfig, "default"
        )
    first, second = launches
    measures = {"seconds": ("time", "s"), "extra_megabytes": ("extra memory", "MB"), "writes": ("writes", "")}
    for key, (name, unit) in measures.items():
        ours, peer = ([getattr(result, key)] for result in (second, first))
        yield Figure(f"Launching a workdir of 1 GiB again: {name}", unit, ours, "Its first launch", peer)


if __name__ == "__main__":
    launch(sys.argv[1])
