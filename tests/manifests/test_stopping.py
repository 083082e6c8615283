"""Tests for what SIGTERM, an eviction and a failure do to real pods."""

import pytest

from airflow_provider_konduktor import JobDisrupted, JobTimeout, OOMKilled
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD

FIRST_ATTEMPT_ONLY = '[ "$RESTART_ATTEMPT" = 0 ] || { echo again; exit 0; }'
POLITE = f"{FIRST_ATTEMPT_ONLY}; trap 'exit 0' TERM; echo running; while :; do sleep 0.1; done"


def assert_one_free_restart(job, size):
    assert job.wait().restarts == 1
    assert job.status().get("restartsCountTowardsMax", 0) == 0
    assert [job.log(rank, attempt=1) for rank in range(size)] == [["again"]] * size


@pytest.mark.parametrize(
    ("size", "rank", "how"), [(2, 1, "evict"), (2, 0, "evict"), (3, 1, "delete"), (1, 0, "evict")]
)
def test_a_disrupted_rank_that_exits_0_does_not_count_as_a_success_and_all_ranks_restart(
    launch, kube, size, rank, how
):
    job = launch(POLITE, num_nodes=size)
    for each in range(size):
        job.wait_for_line("running", each)
    if how == "evict":
        kube.evict(job.pod_name(rank))
    else:
        kube("delete", "pod", job.pod_name(rank), "--wait=false")
    assert_one_free_restart(job, size)


@pytest.mark.parametrize("evicted", [0, 1])
def test_a_peer_that_crashes_while_an_evicted_rank_saves_does_not_count_towards_max_restarts(
    launch, kube, evicted
):
    peer = 1 - evicted
    job = launch(
        f"{FIRST_ATTEMPT_ONLY}; trap 'echo saving' TERM; echo running; {HOLD}; [ $RANK = {evicted} ]",
        num_nodes=2,
    )
    for rank in range(2):
        job.wait_for_line("running", rank)
    saver = job.pod_name(evicted)
    kube.evict(saver)
    wait_until(lambda: "saving" in kube("logs", saver), "the evicted rank to start saving")
    job.release(peer)
    wait_until(lambda: job.status().get("restarts") or failure_is_decided(kube), "the peer's crash to count")
    kube("exec", saver, "--", "touch", "/konduktor/output/go", check=False)
    assert_one_free_restart(job, 2)


def failure_is_decided(kube):
    return any(
        c["type"] == "FailureTarget" for job in kube.get("jobs") for c in job["status"].get("conditions", ())
    )


@pytest.mark.parametrize("start", ["sh -c", "setsid sh -c"])
def test_sigterm_reaches_a_grandchild_and_the_pod_waits_for_it(launch, kube, start):
    saver = f"trap 'echo saving; {HOLD}; echo saved; exit' TERM; echo running; while :; do sleep 0.1; done"
    job = launch(f'{start} "$SAVER" & wait; echo not reached', envs={"SAVER": saver})
    job.wait_for_line("running", 0)
    pod = job.pod_name(0)
    with kube.pinned(pod):
        kube.evict(pod)
        wait_until(lambda: "saving" in kube("logs", pod), "SIGTERM to arrive")
        # This shows that the pod waits, because exec works only in a running container.
        assert kube("exec", pod, "--", "echo", "alive") == "alive\n"
        kube("exec", pod, "--", "touch", "/konduktor/output/go", check=False)
        path = "--output=jsonpath={.status.containerStatuses[0].state.terminated.exitCode}"
        assert wait_until(lambda: kube("get", "pod", pod, path), "the container to end") == "213"


SAVER = """
import multiprocessing, os, signal, time

def save(*_):
    print("saving")
    while not os.path.exists("/konduktor/output/go"):
        time.sleep(0.1)
    print("worker alive:", worker.is_alive())
    time.sleep(999)

worker = multiprocessing.Process(target=time.sleep, args=(999,))
worker.start()
signal.signal(signal.SIGTERM, save)
print("running")
time.sleep(999)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        'python -c "$SAVER" | tee log',
        'trap : TERM; python -c "$SAVER"; true',
        "python - <<END\n$SAVER\nEND\ntrue",
    ],
)
def test_a_trainer_gets_one_sigterm_and_its_workers_and_its_pipe_outlive_the_save(launch, kube, run):
    job = launch(run, envs={"SAVER": SAVER}, image_id="python:3.12-slim")
    job.wait_for_line("running", 0)
    pod = job.pod_name(0)
    kube.evict(pod)
    wait_until(lambda: "saving" in kube("logs", pod), "SIGTERM to arrive")
    kube("exec", pod, "--", "touch", "/konduktor/output/go")
    wait_until(lambda: "worker alive" in kube("logs", pod), "the save to end")
    assert kube("logs", pod).splitlines() == ["running", "saving", "worker alive: True"]


@pytest.mark.slow
def test_restarts_after_disruptions_are_limited_by_max_disruptions(launch, kube):
    job = launch("echo running; sleep 999", job_config={"max_disruptions": 1})
    for attempt in range(2):
        job.wait_for_line("running", 0, attempt)
        kube.evict(job.pod_name(0, attempt))
    assert "more restarts than job_config allows" in job.failure(JobDisrupted).summary
    assert job.status()["restarts"] == 2


def test_exit_code_7_on_rank_1_fails_the_job_and_names_both(launch):
    job = launch('if [ "$RANK" = 1 ]; then echo out; echo err >&2; exit 7; fi; sleep 999', num_nodes=3)
    failure = job.failure()
    assert (failure.rank, failure.exit_code, failure.node) == (1, 7, "sandbox")
    assert failure.summary.startswith(
        f"{job.name} failed: rank 1 on node sandbox ended with exit code 7 after "
    )
    assert failure.last_lines == ["out", "err"]
    assert job.status()["restarts"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1])
def test_the_rank_that_failed_first_is_named_and_not_the_peer_that_failed_because_of_it(launch, first):
    # As in a collective operation, the connection drops when the first rank ends, and its peer then crashes.
    script = f"""
        if [ "$RANK" = {first} ]; then
            nc -ll -p 5000 -e true &
            {HOLD}; exit 7
        fi
        peer=$(echo "$SKYPILOT_NODE_IPS" | sed -n {first + 1}p)
        until nc -w 1 "$peer" 5000 -e true; do sleep 0.1; done
        echo connected
        while nc -w 5 "$peer" 5000 -e true; do sleep 0.05; done
        exit 1
    """
    job = launch(script, num_nodes=2)
    job.wait_for_line("connected", 1 - first)
    job.release(first)
    failure = job.failure()
    assert (failure.rank, failure.exit_code) == (first, 7)


def test_a_reserved_exit_code_from_run_is_an_ordinary_failure(launch):
    job = launch("exit 213")
    assert job.failure().exit_code == 213
    assert job.status()["restarts"] == 0


def test_a_failed_setup_fails_the_job_and_run_never_starts(launch):
    job = launch("echo ran", setup='echo setting up; [ "$RANK" = 0 ] || exit 3', num_nodes=2)
    failure = job.failure()
    assert "rank 1 on node sandbox ended with exit code 3 in setup" in failure.summary
    assert failure.last_lines == ["setting up"]


def test_max_restarts_restarts_every_rank_after_a_failure(launch):
    job = launch(f'{FIRST_ATTEMPT_ONLY}; [ "$RANK" = 0 ]', num_nodes=2, job_config={"max_restarts": 1})
    assert job.wait().restarts == 1
    assert [job.log(rank, attempt=1) for rank in range(2)] == [["again"], ["again"]]


def test_running_out_of_memory_is_reported_with_the_limit(launch):
    failure = launch("tail /dev/zero", memory="32Mi").failure(OOMKilled)
    assert "ran out of memory (limit 32Mi)" in failure.summary


@pytest.mark.slow
def test_the_time_limit_ends_the_job_with_no_restart(launch):
    job = launch("sleep 999", labels={"maxRunDurationSeconds": 5}, job_config={"max_restarts": 3})
    assert "longer than its limit of 5 s" in job.failure(JobTimeout).summary
    assert job.status()["restarts"] == 0


def test_an_eviction_that_comes_after_a_crash_is_not_reported_as_the_cause(launch, kube):
    job = launch(f"trap '' TERM; echo running; {HOLD}; [ $RANK != 0 ] || exit 7", num_nodes=2)
    job.wait_for_line("running", rank=1)
    other = job.pod_name(1)
    with kube.pinned(other):
        job.release(0)
        wait_until(
            lambda: "deletionTimestamp" in kube.request("GET", "pods", other).text, "the Job to stop it"
        )
        kube.evict(other)
        assert "EvictionByEvictionAPI" in kube.request("GET", "pods", other).text
        kube("exec", other, "--", "touch", "/konduktor/output/go")
        failure = job.failure()
    assert (failure.rank, failure.exit_code) == (0, 7)
