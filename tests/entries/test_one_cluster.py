"""Tests the less common cases of a job that changes its entry within one cluster."""

import pytest

from airflow_provider_konduktor import OOMKilled
from airflow_provider_konduktor._airflow.log_truncation import ERASED_NOTICE
from sandbox.waiting import wait_until
from tests.entries.ways import REPORT, USES_MEMORY, Deferred, OnWorker, created, task
from tests.support.accounts import Account
from tests.support.jobs import HOLD
from tests.support.queues import fresh_queue
from tests.support.training import Launch
from tests.support.two_clusters import hold_gpus

pytestmark = pytest.mark.slow
SIZES = [{"memory": 0.125}, {"memory": 0.5}]


def test_a_retry_does_not_go_back_to_a_size_that_ran_out_of_memory(world):
    run = f'echo "entry $KONDUKTOR_RESOURCES_ENTRY runs"; {USES_MEMORY}; exit 7'
    job = Deferred(world, task(run, ordered=SIZES), "entries_twice")
    assert job.task.wait(attempt=2) == "failed"
    ran = [[line for line in job.task.output(attempt) if line.endswith(" runs")] for attempt in (1, 2)]
    assert ran == [["[rank 0] entry 1 runs", "[rank 0] entry 2 runs"], ["[rank 0] entry 2 runs"]]
    shown = str(
        world.airflow.api(
            "GET", f"/dags/entries_twice/dagRuns/{job.task.run.run_id}/taskInstances/train/logs/1"
        )
    )
    assert "entry 1 runs" in shown
    assert ERASED_NOTICE not in job.task.log()


def test_the_largest_entry_fails_the_task_and_is_the_one_that_a_retry_takes(world):
    spec = task(USES_MEMORY, ordered=[{"memory": 0.125}, {"memory": 0.1}])
    launch = Launch("proxied", spec, namespace=world.home.namespace, retries=1)
    for _ in range(2):
        with pytest.raises(OOMKilled, match="limit 128Mi"):
            launch.begin().result()
    assert not launch.lines("with entry 2")
    assert launch.lines("ran out of are left out")


def test_more_memory_uses_up_no_restart_of_a_job_with_several_ranks(world):
    run = f"""
        if [ $KONDUKTOR_RESOURCES_ENTRY = 1 ]; then [ $RANK = 0 ] || exec {USES_MEMORY}; sleep 9999; fi
        {HOLD}
    """
    job = OnWorker(world, task(run, ordered=SIZES, num_nodes=2, job_config={"max_restarts": 2}))
    job.wait_for("Its resources are entry 2")
    [jobset] = world.home.get("jobsets")
    assert jobset["spec"]["failurePolicy"]["maxRestarts"] == 2
    assert job.lines("Rank 1 on node")
    world.hook.delete(jobset["metadata"]["name"], namespace=world.home.namespace)
    assert "was deleted" in job.error()


def test_a_script_that_exits_with_0_after_an_oom_kill_gets_more_memory_too(world):
    summary = OnWorker(world, task(f"{USES_MEMORY} || true\n{REPORT}", ordered=SIZES)).summary()
    assert summary["result"]["entry"] == 2


def test_a_work_queue_runs_again_only_the_item_that_ran_out_of_memory(world):
    run = f"""
        [ $RANK != 1 ] || {USES_MEMORY}
        echo $KONDUKTOR_RESOURCES_ENTRY > $KONDUKTOR_OUTPUT_DIR/item$RANK
    """
    summary = OnWorker(world, task(run, ordered=SIZES, job_config={"completions": 3})).summary()
    texts = {name.rpartition("/")[2]: text for name, text in world.s3.texts(summary["output_uri"]).items()}
    assert (texts["item0"], texts["item1"], len(texts)) == ("1\n", "2\n", 3)


def test_whoever_waits_for_a_detached_job_gives_it_more_memory(world):
    ref = world.hook.launch(task(f"{USES_MEMORY}\n{REPORT}", ordered=SIZES), namespace=world.home.namespace)
    wait_until(
        lambda: world.hook.get_job(ref.name, namespace=ref.namespace).state == "Failed", "the OOM kill"
    )
    assert world.hook.wait(ref.name, namespace=ref.namespace, timeout=120).result["entry"] == 2


def test_a_job_that_a_person_has_suspended_keeps_its_entry(world):
    spec = task(HOLD, accelerators=["H100:8", "A100:8"], job_config={"fallback_seconds": 1})
    ref = world.hook.launch(spec, namespace=world.home.namespace)
    world.hook.suspend(ref.name, namespace=ref.namespace)
    with pytest.raises(TimeoutError):
        world.hook.wait(ref.name, namespace=ref.namespace, timeout=4)
    [jobset] = world.home.get("jobsets")
    assert (jobset["metadata"]["uid"], jobset["spec"]["suspend"]) == (ref.uid, True)


def test_a_job_that_has_only_some_of_its_nodes_gives_way(world):
    hold_gpus(world.home, "node-2")
    entries = [{"accelerators": "H100:8"}, {"accelerators": "H100:4"}]
    # With an autoscaler, two nodes of H100s may yet come.
    spec = task(
        REPORT,
        ordered=entries,
        num_nodes=2,
        job_config={"fallback_seconds": 5},
        config={"kubernetes": {"autoscaler": "generic"}},
    )
    with world.home.history("jobsets") as history:
        assert OnWorker(world, spec).summary()["result"]["gpus"] == 4
    assert len(created(history)) == 2


def test_a_queue_that_is_missing_or_too_small_is_skipped_at_once(world):
    with fresh_queue(world.home) as queue:
        missing = queue.keys() | {"labels": {"kueue.x-k8s.io/queue-name": "missing"}}
        job = OnWorker(world, task(REPORT, ordered=[missing, queue.keys() | {"cpus": "20m+"}, queue.keys()]))
        assert job.summary()["result"]["entry"] == 3
    assert "There is no LocalQueue" in job.lines("Skipping entry 1")[0]
    assert "more than the whole quota" in job.lines("Skipping entry 2")[0]


def test_a_job_with_a_priority_keeps_its_place_in_a_full_queue_that_all_its_entries_share(world):
    with fresh_queue(world.home) as queue:
        keys = queue.keys(urgent=True)
        first = world.hook.launch(
            task("sleep 9999", **keys, job_config={"grace_seconds": 1}), namespace=world.home.namespace
        )
        wait_until(queue.admitted, "the queue to be full")
        entries = [{"use_spot": True}, {"use_spot": False}]
        job = OnWorker(world, task(REPORT, ordered=entries, job_config={"fallback_seconds": 2}, **keys))
        job.wait_for("so it waits where it is")
        assert not job.lines("It goes on with")
        world.hook.delete(first.name, namespace=first.namespace)
        assert job.summary()["state"] == "Completed"


def test_with_no_right_to_read_quotas_kueues_refusal_moves_the_job_at_once(world, connection):
    conn_id = connection(kube_config_path=str(Account(world.home, "plain", "jobs").kubeconfig))
    with fresh_queue(world.home) as queue:
        spec = task(REPORT, ordered=[queue.keys() | {"cpus": "20m+"}, queue.keys()])
        launch = Launch(conn_id, spec, namespace=world.home.namespace).begin()
        assert launch.result()["result"]["entry"] == 2
    assert launch.lines("The job can never start with entry 1")


def test_a_job_with_one_entry_that_is_too_large_says_so_at_once(world):
    job = OnWorker(world, task(REPORT, memory=4000), queue_timeout=1)
    assert "queue_timeout" in job.error()
    [warning], [creation] = (
        job.lines("4000 GiB of memory, which is more than any node has"),
        job.lines("Created"),
    )
    assert job.log.index(warning) < job.log.index(creation)
