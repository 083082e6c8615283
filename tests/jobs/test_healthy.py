"""Tests that a healthy job does not fail because of a fault in the bucket, the API server or the log."""

import re
from collections import Counter

import pytest
from aiohttp import web

from airflow_provider_konduktor import KonduktorHook, render
from airflow_provider_konduktor._core.jobs.actions.submit import submit
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from sandbox.waiting import wait_until
from tests.support.jobs import Job, pod_of, task
from tests.support.servers import Site

WAITING = "konduktor: the bucket cannot be reached. Trying again in 1 s"
# These variables make rclone's own retries end quickly.
QUICK = {"RCLONE_RETRIES": 1, "RCLONE_LOW_LEVEL_RETRIES": 1}
UNTIL_CUT = "while nc -w 1 {} 8333 </dev/null; do echo waiting; sleep 0.2; done"


@pytest.mark.slow
def test_a_pod_that_starts_in_an_outage_waits_for_the_bucket(launcher, s3, outage, kube):
    s3.put("data/a", b"from the bucket\n")
    placed = launcher(s3, bucket=None)("cat /data/a", file_mounts={"/data": f"{s3.url}/data"})
    jobs = [
        launcher(s3)("echo a > $KONDUKTOR_OUTPUT_DIR/a", job_config={"checkpoint_seconds": 60}),
        launcher(s3, bucket=None)("cat /tmp/data/a", file_mounts={"/tmp/data": f"{s3.url}/data"}),
    ]
    for job in jobs:
        job.wait_for_line(WAITING, 0)
    early = (f"--selector=jobset.sigs.k8s.io/jobset-name={placed.name}", "--container=konduktor-places")
    wait_until(lambda: WAITING in kube("logs", *early, check=False), "the init container to wait")
    outage.end()
    assert [job.wait().restarts for job in (*jobs, placed)] == [0, 0, 0]
    assert jobs[1].log(0)[-1] == placed.log(0)[-1] == "from the bucket"


@pytest.mark.slow
def test_a_mount_waits_for_the_bucket(launcher, s3, outage, kube):
    s3.put("data/a", b"from the bucket\n")
    mounts, config = {"/data": {"source": f"{s3.url}/data"}}, {"kubernetes": {"privileged_mounts": True}}
    job = launcher(s3, bucket=None)("cat /data/a", file_mounts=mounts, config=config)
    sidecar = (f"--selector=jobset.sigs.k8s.io/jobset-name={job.name}", "--container=konduktor-mounts")
    wait_until(lambda: "cannot mount" in kube("logs", *sidecar, check=False), "the sidecar to fail once")
    outage.end()
    job.wait()
    assert job.log(0) == ["from the bucket"]


@pytest.mark.slow
def test_a_long_bucket_outage_is_reported_as_an_outage_and_not_as_a_missing_permission(launcher, s3, outage):
    failure = launcher(s3)("true", job_config={"setup_seconds": 1}).failure()
    assert failure.last_lines[-1].endswith("could not be reached for 1 s (job_config.setup_seconds)")
    assert "that right" not in str(failure)


@pytest.mark.slow
def test_an_upload_that_waits_for_the_bucket_does_not_count_as_a_stall(launcher, s3, outage, start):
    outage.end()
    address = re.search(r"//(.*):", outage.url)[1]
    run = f"echo model > $KONDUKTOR_OUTPUT_DIR/model; echo ready; {UNTIL_CUT.format(address)}"
    job = launcher(s3)(run, envs=QUICK, job_config={"stall_seconds": 8})
    job.wait_for_line("ready", 0)
    outage.begin()
    follower = start(job.ref, ranks=(0,))
    # A pause of 16 s is twice stall_seconds, and rclone prints nothing during it.
    follower.wait_for_line(WAITING.replace("1 s", "16 s"))
    outage.end()
    outcome = follower.outcome()
    assert (outcome.failure, s3.texts(outcome.job.output_uri)) == (None, {"model": "model\n"})


@pytest.mark.slow
def test_a_large_result_survives_the_rotation_of_a_full_log(launch):
    run = "yes " + "x" * 999 + " | head -n 11000; printf '\"%020000d\"' 1 > $KONDUKTOR_OUTPUT_DIR/result.json"
    job = launch(run)
    assert job.wait().result == f"{1:020000}"
    assert "x" * 999 not in job.log(0), "The kubelet did not rotate the log."


@pytest.mark.slow
def test_a_result_arrives_although_injected_containers_cut_the_termination_message(hook, kube):
    objects = render(task("printf '\"%01900d\"' 1 > $KONDUKTOR_OUTPUT_DIR/result.json"))
    for each in objects:
        each["metadata"]["namespace"] = kube.namespace
    injected = [{"name": f"proxy-{n}", "image": "busybox:1.37", "command": ["true"]} for n in range(7)]
    pod_of(objects[-1])["containers"][:0] = injected
    with open_session(load_settings(hook.konduktor_conn_id)) as session:
        job = Job(hook, kube, session.call(submit, objects))
    assert job.wait().result == f"{1:01900}"


def quota_conflict():
    """Return the API server's response when admission loses a race to update a ResourceQuota."""
    message = 'Operation cannot be fulfilled on resourcequotas "q": the object has been modified'
    details = {"name": "q", "kind": "resourcequotas"}
    body = {"kind": "Status", "reason": "Conflict", "message": message, "details": details, "code": 409}
    return web.json_response(body, status=409)


@pytest.mark.parametrize("what", ["a job", "a server"])
def test_a_quotas_conflict_on_any_write_is_tried_again(kube, proxy, connection, what):
    writes = Counter()

    def every_other_write(request):
        if request.method not in ("POST", "PATCH"):
            return None
        writes[request.path_qs] += 1
        return quota_conflict() if writes[request.path_qs] % 2 else None

    proxy.answer, conn_id = (
        every_other_write,
        connection(kube_config_secret=proxy.config, namespace=kube.namespace),
    )
    if what == "a job":
        hook = KonduktorHook(conn_id)
        assert Job(hook, kube, hook.launch(task("true", num_nodes=2))).wait().state == "Completed"
    else:
        assert Site(kube, conn_id).deploy("v")["replicas"] == 1
    assert len(writes) >= 3
