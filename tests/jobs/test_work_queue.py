"""Tests that a work queue runs only one item again after an eviction or a failure."""

from collections import Counter

from airflow_provider_konduktor import JobDisrupted, OutputsNotSaved
from tests.support.jobs import HOLD

SAY = 'echo "item $RANK attempt $RESTART_ATTEMPT"'
EVERY_ITEM = range(100)


def runs(follower):
    return Counter(
        line for item in range(8) for line in follower.lines(f"rank {item}") if line.startswith("item")
    )


def test_an_evicted_item_runs_again_alone(launch, start, kube):
    job = launch(
        f'{SAY}; [ "$RANK $RESTART_ATTEMPT" != "1 0" ] || {HOLD}', num_nodes=2, job_config={"completions": 5}
    )
    follower = start(job.ref, ranks=EVERY_ITEM)
    follower.wait_for_line("item 3 attempt 0", "rank 3")
    kube.evict(job.pod_name(1))
    outcome = follower.outcome()
    assert (outcome.job.state, outcome.job.restarts) == ("Completed", 1)
    assert runs(follower) == Counter([*(f"item {n} attempt 0" for n in range(5)), "item 1 attempt 1"])
    [note] = follower.notes("An item did not finish")
    assert "rank 1 on node sandbox was disrupted" in note
    assert note.endswith("It runs again.")


def test_bad_items_use_up_their_own_restarts_and_the_error_names_them(launch, start):
    run = f"{SAY}; case $RANK in 0 | 3) exit 7 ;; 2) [ $RESTART_ATTEMPT = 1 ] ;; esac"
    job = launch(run, num_nodes=4, job_config={"completions": 6, "max_restarts": 1})
    follower = start(job.ref, ranks=EVERY_ITEM)
    failure = follower.outcome().failure
    assert failure.summary.startswith(
        f"{job.name} failed: items 0 and 3 did not succeed, and the others have run."
    )
    assert (failure.rank in (0, 3), failure.exit_code) == (True, 7)
    again = (f"item {n} attempt 1" for n in (0, 2, 3))
    assert runs(follower) == Counter([*(f"item {n} attempt 0" for n in range(6)), *again])


def test_an_item_that_is_disrupted_too_often_fails_alone(launch, kube):
    job = launch(f"{SAY}; [ $RANK != 0 ] || {HOLD}", job_config={"completions": 2, "max_disruptions": 0})
    job.wait_for_line("item 0 attempt 0", rank=0)
    kube.evict(job.pod_name(0))
    assert "item 0 did not succeed" in str(job.failure(JobDisrupted))
    assert job.log(1) == ["item 1 attempt 0"]


def test_a_queue_whose_outputs_would_be_lost_does_not_run_its_other_items(launch, kube):
    job = launch('name=model; echo 1 > "${KONDUKTOR_OUTPUT_DIR}/$name"; : rm', job_config={"completions": 50})
    job.failure(OutputsNotSaved)
    assert len(kube.names("pods")) < 10
