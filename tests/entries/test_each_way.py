"""Tests each case of a job with several entries on a worker, deferred, and from the command line."""

import pytest

from sandbox.waiting import wait_until
from tests.entries.ways import (
    REPORT,
    SAVES_AT_SIGTERM,
    USES_MEMORY,
    created,
    take_away,
    task,
    wait_until_nothing_is_left,
)
from tests.support.queues import fresh_queue
from tests.support.two_clusters import hold_gpus

pytestmark = pytest.mark.slow
QUICKLY = {"fallback_seconds": 3}
H100, A100, WEST = (
    {"accelerators": "H100:8"},
    {"accelerators": "A100:8"},
    {"accelerators": "H100:8", "connection": "west"},
)


def test_a_job_that_gets_no_nodes_takes_the_next_gpu_for_all_its_ranks(world, launch):
    hold_gpus(world.home, "node-1")
    run = f'[ "$KONDUKTOR_NODENAME" = node-2 ] || exit 7\n{REPORT}'
    with world.home.history("jobsets") as history:
        entries = [{"accelerators": "H100:2"}, {"accelerators": "A100:4"}]
        job = launch(task(run, ordered=entries, num_nodes=2, job_config=QUICKLY))
        summary = job.summary()
    assert summary["uid"] == created(history)[0]["metadata"]["uid"]
    assert [summary["result"][key] for key in ("entry", "gpu", "gpus", "node")] == [2, "A100", 4, "node-2"]
    assert summary["resources"] == summary["result"]["resources"]
    assert summary["resources"]["accelerators"] == "A100:4"
    assert summary["restarts"] == 0
    assert summary["gpu_seconds"] == summary["run_seconds"] * 8
    assert job.lines("within fallback_seconds (3s) with entry 1 (H100:2")
    assert job.lines("Its resources are entry 2 (A100:4")


def test_any_of_starts_with_an_entry_that_has_room_and_skips_one_that_never_fits(world, launch):
    hold_gpus(world.home, "node-1")
    with world.home.history("jobsets") as history:
        job = launch(task(REPORT, any_of=[A100 | {"memory": 4000}, H100, A100]))
        assert job.summary()["result"]["entry"] == 3
    assert len(created(history)) == 1
    [skipped] = job.lines("Skipping entry 1")
    assert "Each pod asks for 4000 GiB of memory, which is more than any node has." in skipped


def test_the_list_starts_again_until_queue_timeout_and_nothing_is_left(world, launch):
    for kube, node in ((world.home, "node-1"), (world.west, "sandbox")):
        hold_gpus(kube, node)
    limit = {"kubernetes": {"provision_timeout": 50}}
    job = launch(task(REPORT, ordered=[H100, WEST], job_config=QUICKLY, config=limit))
    assert "within queue_timeout (50 s)" in job.error()
    assert job.lines("It goes on with entry 2")
    assert job.lines("It goes on with entry 1")
    wait_until_nothing_is_left(world)


def test_a_job_keeps_its_place_in_a_queue_until_another_queue_is_better(world, launch):
    with fresh_queue(world.home) as first, fresh_queue(world.home, suffix="-b") as second:
        others = [
            world.hook.launch(
                task("sleep 9999", **queue.keys(), job_config={"grace_seconds": 1}),
                namespace=world.home.namespace,
            )
            for queue in (first, second)
        ]
        wait_until(lambda: first.admitted() and second.admitted(), "both queues to be full")
        with world.home.history("jobsets") as history:
            job = launch(task(REPORT, ordered=[first.keys(), second.keys()], job_config=QUICKLY))
            job.wait_for("which is no better than the job's place in its queue")
            job.wait_for("No other entry is better, so it waits where it is.")
            world.hook.delete(others[1].name, namespace=world.home.namespace)
            summary = job.summary()
        assert summary["resources"]["queue"] == second.name
        assert [item["metadata"]["name"] for item in created(history)].count(summary["name"]) == 2


def test_after_an_oom_kill_the_job_resumes_with_the_next_entry_that_has_more_memory(world, launch):
    run = f"""
        step=$(cat $KONDUKTOR_CHECKPOINT_DIR/step 2>/dev/null || echo 0)
        echo 7 > $KONDUKTOR_CHECKPOINT_DIR/step
        until [ $step = 7 ] || [ -e /tmp/go ]; do sleep 0.2; done
        {USES_MEMORY}
        {REPORT}
    """
    entries = [{"memory": 0.125}, {"memory": 0.125, "cpus": "20m+"}, {"memory": 0.5}]
    job = launch(task(run, ordered=entries, job_config={"checkpoint_seconds": 1}))
    job.wait_for("Its one rank is running")
    [name] = world.home.names("jobsets")
    wait_until(
        lambda: any("index/saves" in each for each in world.s3.names(f"checkpoints/{name}")), "a checkpoint"
    )
    world.home("exec", *world.home.names("pods"), "--", "touch", "/tmp/go")
    summary = job.summary()
    assert (summary["result"]["entry"], summary["result"]["step"]) == (3, 7)
    assert summary["resources"]["memory"] == "512Mi"
    assert job.lines("ran out of memory with entry 1")


def test_an_ordinary_failure_takes_no_other_entry(world, launch):
    with world.home.history("jobsets") as history:
        error = launch(
            task("exit 7", ordered=[{"memory": 0.25}, {"memory": 0.5}], job_config=QUICKLY)
        ).error()
    assert "exit code 7" in error
    assert len(created(history)) == 1


def test_a_job_that_loses_its_spot_node_saves_and_goes_on_with_an_on_demand_node(world, launch):
    world.home("taint", "node", "node-1", "karpenter.sh/capacity-type=spot:NoSchedule")
    job = launch(
        task(
            SAVES_AT_SIGTERM,
            ordered=[{"use_spot": True}, {"use_spot": False}],
            job_config={"fallback_seconds": 8},
        )
    )
    job.wait_for("training")
    [pod] = world.home.get("pods")
    assert pod["spec"]["nodeName"] == "node-1"
    assert "karpenter.sh/do-not-disrupt" not in pod["metadata"]["annotations"]
    take_away(world)
    summary = job.summary()
    assert (summary["result"]["node"], summary["result"]["step"]) == ("node-2", 7)
    assert summary["resources"]["use_spot"] is False


def test_a_job_takes_its_checkpoint_and_its_uid_to_another_cluster(world, launch):
    job = launch(
        task(
            SAVES_AT_SIGTERM,
            ordered=[H100, WEST | {"accelerators": "H100:2"}],
            job_config={"fallback_seconds": 8},
        )
    )
    job.wait_for("training")
    [first] = world.home.get("jobsets")
    take_away(world)
    summary = job.summary()
    assert [summary["result"][key] for key in ("node", "gpus", "step")] == ["sandbox", 2, 7]
    assert (summary["uid"], summary["restarts"]) == (first["metadata"]["uid"], 1)
    assert summary["resources"]["connection"] == "west"
    assert "result.json" in world.s3.texts(summary["output_uri"])
    assert not world.home.names("jobsets,secrets")


@pytest.mark.parametrize("down", ["own", "other"])
def test_a_cluster_that_is_down_before_anything_was_created_is_skipped(world, launch, down):
    proxy, entries = (world.home_proxy, [H100, WEST]) if down == "own" else (world.west_proxy, [WEST, H100])
    proxy.refuse = lambda request: True
    job = launch(task(REPORT, ordered=entries))
    assert job.summary()["result"]["entry"] == 2
    assert "Its cluster cannot be used" in job.lines("Skipping entry 1")[0]


def test_a_wrong_entry_is_refused_before_anything_is_created(world, launch):
    error = launch(task(REPORT, ordered=[H100, {"connection": "nowhere"}])).error()
    assert "resources.connection cannot be used: Airflow has no connection named nowhere." in error
    assert not world.home.names("jobsets,secrets,services")
