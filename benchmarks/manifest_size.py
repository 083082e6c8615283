"""Measure how the JSON size of a job's objects grows with its number of nodes."""

import json
from collections.abc import Iterator

from airflow_provider_konduktor import render
from benchmarks.figures import Figure
from tests.support.jobs import task


def figures() -> Iterator[Figure]:
    many, few = (render(task("torchrun train.py", name="train", num_nodes=nodes)) for nodes in (1024, 8))
    for name, part in (("The JobSet", slice(-1, None)), ("All objects", slice(None))):
        ours, peer = ([len(json.dumps(objects[part]))] for objects in (many, few))
        yield Figure(f"{name} for 1,024 nodes", "bytes", ours, "Our own 8 nodes", peer, goal=2)
