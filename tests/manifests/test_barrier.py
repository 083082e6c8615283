"""Tests for the barrier, in real pods."""

import json

import pytest

from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Job, task

CLOCK = "cut -d' ' -f1 /proc/uptime"


def joined(job):
    return job.shell(0, "ls /konduktor/state/joined").split()


def test_no_rank_runs_before_the_slowest_setup_ends(launch):
    job = launch(CLOCK, setup=f'if [ "$RANK" = 2 ]; then {HOLD}; {CLOCK}; fi', num_nodes=3)
    wait_until(lambda: joined(job) == ["1"], "rank 1 to wait at the barrier")
    assert job.log(0) == job.log(1) == []
    job.release(2)
    job.wait()
    setup_ended = float(job.log(2)[0])
    assert all(float(job.log(rank)[-1]) >= setup_ended for rank in range(3))


@pytest.mark.slow
def test_no_rank_runs_before_rank_0_has_set_up(launch):
    job = launch("echo ran", setup=f'if [ "$RANK" = 0 ]; then {HOLD}; fi', num_nodes=2)
    wait_until(lambda: joined(job) == ["1"], "rank 1 to wait at the barrier")
    assert job.log(1) == []
    job.release(0)
    job.wait()
    assert job.log(1) == ["ran"]


def test_the_barrier_needs_no_dns_name_of_a_pod(hook, kube, monkeypatch):
    """The pods never get DNS names here, because a real DNS may cache a missing name for 30 s."""
    monkeypatch.setattr("airflow_provider_konduktor._runtime.launch.direct.new_token", lambda: "fixed")
    name = "job-a4c9737956"
    # The JobSet controller keeps an existing Service of the same name, and this one selects none of its pods.
    kube("create", "service", "clusterip", name, "--clusterip=None")
    lookup = f"nc -w 2 {name}-workers-0-0.{name} 1 2>&1 || true"
    job = Job(hook, kube, hook.launch(task(lookup, num_nodes=2)))
    assert job.name == name
    job.wait()
    assert job.log(1) == [f"nc: bad address '{name}-workers-0-0.{name}'"]


@pytest.mark.slow
def test_the_barriers_service_exists_before_any_pod_can_resolve_it(proxied_hook, kube, proxy):
    # The job is held, because an EndpointSlice has ports only while its pod runs.
    job = proxied_hook.launch(task(HOLD, num_nodes=2))
    created = [path.rpartition("/")[2] for method, path in proxy.succeeded if method == "POST"]
    assert created[-1] == "jobsets"
    selector = f"--selector=kubernetes.io/service-name={job.name}-barrier"
    [slice_] = wait_until(
        lambda: [each for each in kube.get("endpointslices", selector) if each["endpoints"]], "an endpoint"
    )
    [service] = kube.get("services", f"--field-selector=metadata.name={job.name}-barrier")
    assert service["spec"]["clusterIP"] != "None"
    assert slice_["ports"][0]["port"] == 29490


@pytest.mark.slow
def test_a_run_that_ends_at_once_leaves_no_rank_waiting_at_the_barrier(launch):
    jobs = [launch("true", num_nodes=4) for _ in range(3)]
    assert [(summary.state, summary.restarts) for summary in (job.wait() for job in jobs)] == [
        ("Completed", 0)
    ] * 3


def test_ranks_learn_each_others_addresses(launch):
    job = launch(
        'echo "$RANK $MASTER_ADDR $NODE_HOST_IPS $RDZV_CONF"; echo "$SKYPILOT_NODE_IPS"', num_nodes=3
    )
    job.wait()
    addresses = [job.pod(rank)["status"]["podIP"] for rank in range(3)]
    for rank in range(3):
        first = f"{rank} {addresses[0]} {','.join(addresses)} is_host={json.dumps(rank == 0)}"
        assert job.log(rank) == [first, *addresses]


def test_rank_0_answers_only_callers_with_the_token(launch):
    job = launch("true", setup=f'if [ "$RANK" = 1 ]; then {HOLD}; fi', num_nodes=2)

    def call(token):
        line = f"{token} 0 join 1 stranger 127.0.0.9"
        return job.shell(1, f"(echo {line}; sleep 1) | nc {job.name}-barrier 29490").split()

    assert wait_until(lambda: call("wrong"), "rank 0 to answer") == ["no"]
    assert joined(job) == []
    job.release(1)
    job.wait()


def test_a_rank_that_never_arrives_fails_the_job_after_setup_seconds(launch):
    job = launch(
        "true", setup=f'if [ "$RANK" = 1 ]; then {HOLD}; fi', num_nodes=2, job_config={"setup_seconds": 2}
    )
    failure = job.failure()
    assert "rank 0 on node sandbox ended with exit code 1 at the barrier" in failure.summary
    assert failure.last_lines == [
        "konduktor: rank 1 did not reach the barrier in 2 s (job_config.setup_seconds)"
    ]


@pytest.mark.slow
def test_a_job_resumed_while_its_old_pods_terminate_passes_the_barrier_with_new_addresses(launch, kube):
    job = launch("trap 'sleep 2; exit 0' TERM; echo running; while :; do sleep 0.1; done", num_nodes=2)
    for rank in range(2):
        job.wait_for_line("running", rank)
    kube("patch", "jobset", job.name, "--type=merge", '--patch={"spec": {"suspend": true}}')
    wait_until(lambda: not live_pods(kube), "the old pods to be told to stop")
    second_run = json.dumps({"stringData": {"run.checked.sh": 'echo "$NODE_HOST_IPS"'}})
    kube("patch", "secret", f"{job.name}-scripts", f"--patch={second_run}")
    kube("patch", "jobset", job.name, "--type=merge", '--patch={"spec": {"suspend": false}}')
    # Kubernetes may count the stopped pods as failed. That restart does not count towards max_restarts.
    attempt = job.wait().restarts
    assert job.status().get("restartsCountTowardsMax", 0) == 0
    assert job.log(1, attempt) == [",".join(job.pod(rank, attempt)["status"]["podIP"] for rank in range(2))]


def live_pods(kube):
    return {pod["metadata"]["name"] for pod in kube.get("pods") if "deletionTimestamp" not in pod["metadata"]}


def test_more_completions_than_nodes_make_a_work_queue_with_no_barrier(launch, kube):
    job = launch('echo "$RANK $PET_NNODES $PET_NODE_RANK"', num_nodes=2, job_config={"completions": 3})
    job.wait()
    assert [job.log(rank) for rank in range(3)] == [["0 1 0"], ["1 1 0"], ["2 1 0"]]
    assert f"{job.name}-barrier" not in kube.names("services")
