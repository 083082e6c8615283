"""Tests that a stopped rank restores a complete checkpoint or none, and never a partial one."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from sandbox.layout import PROJECT
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD

SAVED = "konduktor: saved a checkpoint"
SHOW = 'cd $KONDUKTOR_CHECKPOINT_DIR; [ $RESTART_ATTEMPT = 0 ] || { grep -rH . * | sed "s/^/has /"; exit; }\n'


def restored(job, rank=0):
    return sorted(line[4:] for line in job.log(rank, attempt=1) if line.startswith("has "))


def wait_for_saves(job, count):
    wait_until(lambda: job.log(0).count(SAVED) >= count, f"{count} saves")


@pytest.mark.slow
def test_only_a_folder_that_has_stopped_changing_is_saved_and_the_log_warns_otherwise(launcher, s3, kube):
    run = f"""{SHOW}
        mkdir step-1; echo whole > 'step-1/a b'; ln -s 'step-1/a b' last; {HOLD}
        rm -r step-1 last; exec 3> model; echo half >&3; echo writing; sleep 600
    """
    job = launcher(s3)(run, job_config={"checkpoint_seconds": 1, "grace_seconds": 9})
    wait_for_saves(job, 1)
    job.release(0)
    cause = "/konduktor/checkpoint/model is open for writing"
    wait_until(
        lambda: any("warning: no checkpoint has been saved" in line and cause in line for line in job.log(0)),
        "a warning",
    )
    kube.evict(job.pod_name(0))
    assert job.wait().restarts == 1
    assert restored(job) == ["last:whole", "step-1/a b:whole"]
    [message] = [line for line in job.log(0, attempt=1) if line.startswith("konduktor:")]
    assert message.startswith("konduktor: resuming from the checkpoint of 20")
    assert message.endswith(f" UTC in {s3.url}/checkpoints/{job.name}")


# The pod samples the open files. If one sample has a writer and the next finds its process gone, the write
# counts as interrupted. So this writer waits to be seen with its file open, and then with it closed.
WRITERS = "/konduktor/state/checkpoint/writers"
SAVE = f"{{ echo new; until [ -s {WRITERS} ]; do :; done; }} > model; while [ -s {WRITERS} ]; do :; done"
ANSWERS = {
    "it saves": (f"trap '{SAVE}; exit 143' TERM", "model:new"),
    "it exits with 0 as soon as it has saved": (
        f"trap 'exec > model; echo new; until [ -s {WRITERS} ]; do :; done; exit 0' TERM",
        "model:new",
    ),
    "it exits with 143 while its file is open": (
        f"trap 'exec > model; echo half; until [ -s {WRITERS} ]; do :; done; exit 143' TERM",
        "model:old",
    ),
    "it has already saved, and ignores SIGTERM": ("echo new > model", "model:new"),
    "it is killed after the grace period": ("trap 'echo half > model; sleep 600' TERM", "model:old"),
    "its writer is killed": (
        "trap 'timeout -s KILL 2 sh -c \"exec > model; echo half; exec sleep 9\"; exit 1' TERM",
        "model:old",
    ),
    "its save fails": ("trap 'echo half > model; exit 1' TERM", "model:old"),
    "it never stops writing": ("(while echo half >> model; do sleep 0.05; done) &", "model:old"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "expected"), ANSWERS.values(), ids=ANSWERS)
def test_the_save_after_sigterm_counts_only_if_it_is_complete(launcher, s3, kube, answer, expected):
    """The first eviction saves "old". The period is so long that no periodic save happens during the test."""
    run = f"""
        cd $KONDUKTOR_CHECKPOINT_DIR
        case $RESTART_ATTEMPT in
            0) echo old > model ;;
            1) {answer}
               ;;
            *) grep -H . *; exit ;;
        esac
        echo ready; while :; do sleep 0.2; done
    """
    job = launcher(s3)(run, job_config={"checkpoint_seconds": 3600, "grace_seconds": 15})
    for attempt in range(2):
        job.wait_for_line("ready", 0, attempt)
        kube.evict(job.pod_name(0, attempt))
    assert job.wait().restarts == 2
    assert job.log(0, attempt=2)[-1] == expected


def test_shards_are_restored_to_every_rank_and_only_as_one_set(launcher, s3, kube):
    run = f"""{SHOW}
        step() {{ rm -f step-*; echo $1 > step-$1-of-$RANK; echo $RANK > own; }}
        step 1; {HOLD}; rm /konduktor/output/go
        step 2; {HOLD}
        step 3; [ $RANK = 0 ] || exec 3>> own; echo third; sleep 600
    """
    job = launcher(s3)(run, num_nodes=2, job_config={"checkpoint_seconds": 2, "grace_seconds": 6})
    rounds = f"checkpoints/{job.name}/konduktor"

    def kept():
        return sorted(name.rpartition("/")[2] for name in s3.names(f"{rounds}/data") if "step" in name)

    wait_for_saves(job, 1)
    for rank in range(2):
        job.release(rank)
    wait_until(lambda: kept() == ["step-2-of-0", "step-2-of-1"], "the first step to be pruned")
    for rank in (1, 0):
        job.release(rank)
        job.wait_for_line("third", rank)
    wait_until(lambda: "step-3-of-0" in kept(), "rank 0's share of the third step")
    kube.evict(job.pod_name(1))
    job.wait()
    for rank in range(2):
        assert restored(job, rank) == [f"own:{rank}", "step-2-of-0:2", "step-2-of-1:2"]


@pytest.mark.slow
def test_the_last_save_of_a_rank_that_fails_after_a_peers_eviction_is_restored_without_stale_copies(
    launcher, s3, kube
):
    """After the first restart, ranks 0 and 1 hold a restored copy of each file that rank 2 then replaces."""
    run = f"""
        cd $KONDUKTOR_CHECKPOINT_DIR
        [ $RESTART_ATTEMPT != 2 ] || {{ grep -H . *; exit; }}
        [ $RANK != 2 ] || {{ rm -f *; echo $RESTART_ATTEMPT | tee model > step-$RESTART_ATTEMPT; sleep 3; }}
        [ $RANK = 2 ] || trap 'echo stopping; {HOLD}; exit' TERM
        echo ready; {HOLD}; exit 1
    """
    job = launcher(s3)(run, num_nodes=3, job_config={"checkpoint_seconds": 4})
    for attempt in range(2):
        names = [job.pod_name(rank, attempt) for rank in range(3)]
        for rank in range(3):
            job.wait_for_line("ready", rank, attempt)
        kube.evict(names[1])
        for name in names[:2]:
            wait_until(lambda: "stopping" in kube.log(name), "ranks 0 and 1 to get SIGTERM")  # noqa: B023
        kube("exec", names[2], "--", "touch", "/konduktor/output/go", check=False)
        marker = re.compile(f"rounds/0*{attempt + 1}-9999999998-[^/]*/2_")
        wait_until(lambda: marker.search(str(s3.names())), "rank 2's last save")  # noqa: B023
        for name in names[:2]:
            kube("exec", name, "--", "touch", "/konduktor/output/go", check=False)
    assert job.wait().restarts == 2
    assert job.log(1, attempt=2)[-2:] == ["model:1", "step-1:1"]


def test_rank_0_saves_when_another_rank_is_evicted_and_the_log_names_the_evicted_rank(launcher, s3, kube):
    run = f"""{SHOW}
        [ $RANK != 0 ] || trap 'echo saved > model; exit 0' TERM
        [ $RANK = 0 ] || trap '{HOLD}; exit' TERM
        echo ready; while :; do sleep 0.2; done
    """
    job = launcher(s3)(run, num_nodes=2, job_config={"checkpoint_seconds": 3600})
    for rank in range(2):
        job.wait_for_line("ready", rank)
    job.hook._log = log = Mock()
    with ThreadPoolExecutor(1) as pool:
        waiting, name = pool.submit(job.wait), job.pod_name(1)
        wait_until(lambda: "ranks are running" in str(log.mock_calls), "the wait to begin")
        kube.evict(name)
        wait_until(lambda: any(each.endswith("/model") for each in s3.names()), "rank 0's save")
        kube("exec", name, "--", "touch", "/konduktor/output/go", check=False)
        assert waiting.result().restarts == 1
    assert restored(job, 1) == ["model:saved"]
    assert "rank 1 on node sandbox was disrupted" in str(log.mock_calls)


@pytest.mark.slow
def test_a_checkpoint_that_has_lost_a_file_is_not_restored(launcher, s3, kube):
    job = launcher(s3)(f"{SHOW}echo 1 > a; echo 2 > b; sleep 600", job_config={"checkpoint_seconds": 1})
    wait_until(
        lambda: len(s3.names(f"checkpoints/{job.name}/konduktor/data")) == 2 and SAVED in job.log(0), "a save"
    )
    s3.remove(next(name for name in s3.names() if name.endswith("/b")))
    kube.evict(job.pod_name(0))
    failure = job.failure()
    assert "while restoring its checkpoint" in failure.summary
    assert "files are missing from" in str(failure)


# This writes the stored layout, which later versions must still read. The later round lacks rank 1's marker.
STORED = """
    put() { printf "$2" | rclone -q rcat $KONDUKTOR_CHECKPOINT_URI/konduktor/$1; }
    old=000001-0000000600-aaaa new=000001-0000001200-aaaa
    put data/$old-0/model whole; put rounds/$old/0_2_$old-0_1_c0de_e4f5_1798000000
    put data/$old-1/shard whole; put rounds/$old/1_2_$old-1_1_c0de_e4f5_1798000000
    put data/$new-0/model later; put rounds/$new/0_2_$new-0_1_c0de_e4f5_1798000600
"""


def test_a_checkpoint_in_the_stored_layout_is_restored(launcher, s3):
    job = launcher(s3)(
        "cd $KONDUKTOR_CHECKPOINT_DIR; grep -H . *", setup=STORED, job_config={"checkpoint_seconds": 600}
    )
    job.wait()
    resuming, warning, *found = job.log(0)
    assert "resuming from the checkpoint of 2026-12-23 04:26:40 UTC" in resuming
    assert "the code and envs and num_nodes changed" in warning
    assert found == ["model:whole", "shard:whole"]


@pytest.mark.slow
def test_a_listing_that_fails_removes_no_checkpoint(launcher, s3):
    """A wrapper around rclone fails the third listing of the rounds, which is the first periodic save's.

    The last complete round refers to the data of an earlier round, so pruning must keep that data.
    """
    setup = f"""
        [ $RANK = 0 ] || exit 0
        {STORED}
        for rank in 0 1; do put rounds/000001-0000000900-aaaa/${{rank}}_2_$old-${{rank}}_1_c0de_e4f5_1; done
        cd /konduktor/state/rclone; mv rclone real
        echo '#!/bin/sh
            case "$*" in *lsf*/rounds) echo >> /tmp/calls; [ $(wc -l < /tmp/calls) != 3 ] || exit 1 ;; esac
            exec /konduktor/state/rclone/real "$@"' > rclone; chmod +x rclone
    """
    run = "[ $RANK != 0 ] || until [ $(wc -l < /tmp/calls) -gt 8 ]; do sleep 0.2; done"
    job = launcher(s3)(run, setup=setup, num_nodes=2, job_config={"checkpoint_seconds": 1})
    job.wait()
    assert [*s3.texts(f"{s3.url}/checkpoints/{job.name}/konduktor/data").values()].count("whole") == 2


@pytest.mark.slow
def test_a_shard_from_before_a_stop_is_not_restored_with_one_from_after_it(launcher, s3, kube):
    run = f"""{SHOW}
        [ $RANK = 0 ] || trap 'echo 2 > shard-1; exit 0' TERM
        echo 1 > shard-$RANK; while :; do sleep 0.2; done
    """
    # The next attempt is held, because its first save would prune the new shard.
    setup = f"[ $RESTART_ATTEMPT$RANK != 10 ] || {{ echo held; {HOLD}; }}"
    job = launcher(s3)(run, setup=setup, num_nodes=2, job_config={"checkpoint_seconds": 2})
    wait_until(
        lambda: {name[-7:] for name in s3.names() if "/data/" in name} == {"shard-0", "shard-1"},
        "both shards",
    )
    wait_for_saves(job, 1)
    kube.evict(job.pod_name(1))
    job.wait_for_line("held", 0, attempt=1)
    assert "2\n" in s3.texts(f"{s3.url}/checkpoints/{job.name}/konduktor/data").values()
    job.release(0, attempt=1)
    job.wait()
    assert restored(job) == ["shard-0:1", "shard-1:1"]


@pytest.mark.slow
def test_saves_go_on_after_a_peers_run_has_ended(launcher, s3, kube):
    run = f"""
        [ $RANK = 0 ] || exit 0
        {SHOW}{HOLD}; echo 1 > model; trap 'echo 2 > model; exit 0' TERM; while :; do sleep 0.2; done
    """
    job = launcher(s3)(run, num_nodes=2, job_config={"checkpoint_seconds": 2})
    job.release(0)
    wait_for_saves(job, 1)
    kube.evict(job.pod_name(0))
    job.wait()
    assert restored(job) == ["model:2"]


@pytest.mark.parametrize(("unsaved", "at"), [(0, 615), (1200, 615), (1201, 630), (3600, 720), (10**6, 1080)])
def test_saves_are_tried_less_often_while_none_completes(unsaved, at):
    script = PROJECT / "airflow_provider_konduktor/_core/manifests/scripts/checkpoint.sh"
    command = ["bash", script, "eval", f"schedule_round 601 {unsaved}; echo $period_start $round_at"]
    env = {"_KONDUKTOR_CHECKPOINT_SECONDS": "600", "PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(command, env=env, text=True) == f"600 {at}\n"
