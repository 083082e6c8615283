"""Provides objects recorded from the real cluster, for tests of pure functions.

A fixture that uses `recorded` runs its tests twice. `make unit` reads the file in tests/recordings.
`make test-full` also runs them on fresh objects, which shows that the file still matches the cluster. With
RECORD=1 that run writes the file again.
"""

import copy
import json
import os

import pytest

from airflow_provider_konduktor._core.jobs.status.state import JobState
from sandbox.layout import PROJECT
from sandbox.waiting import wait_until

SOURCES = ["recorded", pytest.param("live", marks=[pytest.mark.slow, pytest.mark.sandbox])]
_live = {}


def recorded(request, name, record, *fixtures):
    """Return the objects under `name`. `record` makes them in the sandbox, and takes those fixtures."""
    file = PROJECT / f"tests/recordings/{name}.json"
    if request.param == "recorded":
        return json.loads(file.read_text())
    if name not in _live:
        _live[name] = record(*map(request.getfixturevalue, fixtures))
        for item in _live[name]:
            item["metadata"].pop("managedFields", None)
        if os.environ.get("RECORD"):
            file.write_text(json.dumps(_live[name], indent=1) + "\n")
    return copy.deepcopy(_live[name])


def one_rank_finished(request):
    """Return a JobSet and its two pods, of which rank 0 still runs and rank 1 has finished."""
    return recorded(request, "one_rank_finished", _finish_one_rank, "launch", "kube")


def _finish_one_rank(launch, kube):
    job = launch('[ "$RANK" = 1 ] || sleep 999', num_nodes=2)
    wait_until(lambda: job.pod(1)["status"]["phase"] == "Succeeded", "rank 1 to finish")
    wait_until(lambda: job.status()["replicatedJobsStatus"][0]["ready"], "the JobSet to count it")
    return kube.get("jobsets")[0], job.pod(0), job.pod(1)


def state(jobset, *pods):
    return JobState(jobset, [(pod, False) for pod in pods])
