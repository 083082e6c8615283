"""Tests the operators that suspend, resume and delete a JobSet.

tests/jobs/test_queue.py tests them under Kueue.
"""

import pytest

from airflow_provider_konduktor import ClusterError, JobSetDeleteOperator, SpecError
from tests.support.jobs import HOLD


@pytest.mark.slow
def test_a_job_is_suspended_resumed_and_deleted(airflow, kube, launch):
    job = launch(f"echo running; {HOLD}", num_nodes=2)

    def run(verb):
        task = airflow.start(verb, kube, name=job.name).task(verb)
        assert task.wait() == "success"
        return task.log()

    first = job.pod_name(0)
    assert f"{job.name} is suspended, and its pods have stopped." in run("suspend")
    assert [pod for pod in kube.get("pods") if pod["status"]["phase"] in ("Pending", "Running")] == []
    assert job.hook.get_job(job.name).state == "Suspended"
    assert f"{job.name} is resumed." in run("resume")
    job.wait_for_line("running", 0, job.attempt())
    assert job.pod_name(0, job.attempt()) != first
    assert f"{job.name} is deleted, and its pods are gone." in run("delete")
    assert kube.names("jobsets,pods") == []


def test_only_a_delete_accepts_a_missing_jobset_and_none_touches_a_finished_one(hook, launch, kube):
    job = launch("true")
    job.wait()
    before = kube.get("jobsets")
    for verb in (hook.suspend, hook.resume):
        verb(job.name)
        with pytest.raises(ClusterError, match=f"There is no JobSet {kube.namespace}/{job.name}"):
            verb(job.name, uid="another")
    for name in ("missing", "", ".."):
        hook.delete(name)
    assert kube.get("jobsets") == before


@pytest.mark.parametrize("name", [None, "", " "])
def test_a_name_that_rendered_to_nothing_is_refused(name):
    with pytest.raises(SpecError, match="name must be a JobSet's name"):
        JobSetDeleteOperator(task_id="delete", name=name).execute({})
