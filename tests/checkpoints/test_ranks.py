"""Tests the checkpoints of several ranks."""

import signal

import pytest

slow = pytest.mark.slow
SHARD = "echo {0} > tmp$RANK; mv tmp$RANK shard$RANK"
STEP = "mkdir -p step-{0}; echo {0} > step-{0}/shard-$RANK"


def test_shards_that_are_rewritten_are_restored_only_as_one_step(local_job):
    job = local_job(size=2, period=1).start()
    job.save(SHARD.format(1))
    job[0].do(SHARD.format(2))
    job[0].wait_until(lambda: sum(name.endswith("/shard0") for name in job.stored()) == 2, "its upload")
    job.crash(1)
    job.start()
    assert job[0].files() == job[1].files() == {"shard0": "1", "shard1": "1"}
    assert "is lost, since only some ranks have rewritten their shard0" in job[0].log


@slow
def test_shards_are_not_mixed_when_both_ranks_have_gone_on_since_the_last_save(local_job):
    job = local_job(size=2).start()
    job.do("trap 'echo 1 > shard$RANK; exit 0' TERM")
    job.evict()
    job.start().do(SHARD.format(9))
    # Rank 0's next step comes later than the ranks have ever been apart.
    times = [(rank.folder / f"shard{n}").stat().st_ctime for n, rank in enumerate(job.ranks)]
    earlier = [(rank.folder / f"shard{n}").stat().st_ctime for n, rank in enumerate(job.logs[:2])]
    job[0].do(f"sleep {2 * abs(earlier[0] - earlier[1]) + abs(times[0] - times[1]) + 1}; {SHARD.format(10)}")
    job.crash(1)
    assert job.start()[0].files() == {"shard0": "1", "shard1": "1"}


@slow
def test_a_shard_from_before_sigterm_is_not_restored_with_one_from_after_it(local_job):
    job = local_job(size=2, period=1).start()
    job.save(SHARD.format(1))
    job[1].do("trap 'echo 2 > shard1; exit 0' TERM")
    job.evict(1)
    assert job.start()[0].files() == {"shard0": "1", "shard1": "1"}


@slow
def test_a_file_that_one_rank_never_rewrites_does_not_hold_back_anothers(local_job):
    job = local_job(size=2, period=1).start()
    job.save("echo 0 > state$RANK")
    job[0].do("echo 1 > state0")
    job[0].wait_until(lambda: sum(name.endswith("/state0") for name in job.stored()) == 2, "its upload")
    job[0].do("echo 2 > state0")
    job.wait_until_saved()
    job[0].do("echo 3 > state0")
    job.crash()
    assert job.start()[0].files() == {"state0": "3", "state1": "0"}


@slow
def test_a_step_that_only_some_ranks_have_written_is_left_out(local_job):
    job = local_job(size=3).start()
    job.do(f"{STEP.format(9)}; {STEP.format(10)}")
    job[0].do(STEP.format(11))
    job[2].do(STEP.format(11))
    job.crash(1)
    assert sorted(path.name for path in job.start()[1].folder.iterdir()) == ["step-10", "step-9"]
    assert len(job[1].files()) == 6


def test_every_rank_gets_sigterm_while_the_others_are_still_saving(local_job, tmp_path):
    job = local_job(size=3).start()
    meet = f"touch {tmp_path}/got-$RANK; until [ $(ls {tmp_path} | grep -c got-) = 3 ]; do sleep 0.05; done"
    job.do(f"trap '{meet}; {STEP.format(5)}; exit 0' TERM")
    job[2].signal(signal.SIGTERM)
    assert [rank.wait() for rank in job.ranks] == [213] * 3
    assert job.start()[0].files() == {f"step-5/shard-{rank}": "5" for rank in range(3)}


@slow
@pytest.mark.parametrize("is_saved_first", [True, False])
def test_a_step_that_rank_0_deletes_goes_on_the_other_ranks_too(local_job, is_saved_first):
    job = local_job(size=2, period=1).start()
    if is_saved_first:
        job.save(f"{STEP.format(1)}; mkdir best; echo 1 > best/shard-$RANK")
    else:
        job[1].do(STEP.format(1))
    job.do(STEP.format(2))
    job[0].do("rm -rf step-1 best")
    job[1].wait_until(lambda: [path.name for path in job[1].folder.iterdir()] == ["step-2"], "them to go")
    job.kill()
    assert sorted(job.start()[0].files()) == ["step-2/shard-0", "step-2/shard-1"]


@slow
def test_folders_that_are_numbered_by_rank_are_not_taken_for_old_steps(local_job):
    job = local_job(size=3, period=1).start()
    job.save("mkdir ckpt_$RANK; echo 1 > ckpt_$RANK/model")
    job.evict()
    job.start().save("echo 2 > ckpt_$RANK/model")
    job.evict()
    assert job.start()[0].files() == {f"ckpt_{rank}/model": "2" for rank in range(3)}


@slow
def test_a_rank_can_restore_only_its_own_files_and_rank_0s(local_job):
    job = local_job(size=3, checkpoint_restore="own").start()
    job.do(f"{STEP.format(1)}; echo $RANK > rng")
    for _ in range(2):
        job.evict()
        job.start()
        assert job[0].files() == {"step-1/shard-0": "1", "rng": "0"}
        assert job[2].files() == {"step-1/shard-0": "1", "step-1/shard-2": "1", "rng": "2"}


@slow
def test_a_job_of_another_size_gets_every_shard_and_goes_on_saving(local_job):
    job = local_job(size=3).start()
    job.do(STEP.format(1))
    job.evict()
    job.size = 2
    assert len(job.start()[1].files()) == 3
    job.do(STEP.format(2))
    job.evict()
    assert len(job.start()[1].files()) == 5


@slow
@pytest.mark.parametrize(("written_by", "expected"), [("0", "2"), ("$RANK", "1")])
def test_a_lost_ranks_files_are_not_needed_if_it_holds_no_state(local_job, written_by, expected):
    job = local_job(size=2).start()
    job.do(f"[ $RANK != {written_by} ] || echo 1 > model-$RANK.pt")
    job.evict()
    job.start()[0].do("echo 2 > model-0.pt")
    job[1].signal(signal.SIGKILL)
    job.evict(0)
    assert job.start()[0].files()["model-0.pt"] == expected


@slow
def test_markers_that_differ_between_ranks_do_not_make_a_save(local_job):
    job = local_job(size=2).start()
    job.do("echo 1 | tee part-of-$RANK > .konduktor-complete")
    job.evict()
    job.start().do("echo 2 > part-of-$RANK; echo $((2 + RANK)) > .konduktor-complete")
    job.evict()
    assert job.start()[0].files()["part-of-0"] == "1"
    assert "the ranks' files .konduktor-complete differ" in job[0].log


def test_a_success_publishes_every_ranks_files_as_a_plain_folder(local_job):
    job = local_job(size=2, period=1).start()
    job.save(f"{STEP.format(1)}; {STEP.format(2)}; echo $RANK > config.json")
    job[0].do("rm -r step-1; echo final > model.safetensors; ln -s model.safetensors last")
    job[1].do("echo odd > 'a\uff0fé'")
    assert job.succeed() == [0, 0]
    assert job.published() == {
        "a\uff0fé": "odd\n",
        "config.json": "0\n",
        "last": "final\n",
        "model.safetensors": "final\n",
        "step-2/shard-0": "2\n",
        "step-2/shard-1": "2\n",
    }


@slow
def test_saves_go_on_after_another_ranks_run_has_ended(local_job):
    job = local_job(size=2, period=1).start()
    job[1].send("exit 0")
    job[0].do("echo 1 > model")
    job.wait_until_saved()
    job.kill()
    assert job.start()[1].files() == {"model": "1"}


@slow
def test_a_shared_folder_keeps_what_was_not_saved_and_falls_back_like_any_other(local_job):
    job = local_job(size=2, shared=True).start()
    job.do(f"{STEP.format(1)}; {STEP.format(2)}")
    inode = (job[0].folder / "step-1/shard-1").stat().st_ino
    job.kill()
    assert len(job.start()[1].files()) == 4
    assert "warning" not in job[0].log
    assert job.crash(1) == [213, 213]
    assert sorted(job.start()[1].files()) == ["step-1/shard-0", "step-1/shard-1"]
    assert (job[0].folder / "step-1/shard-1").stat().st_ino == inode
    assert job.succeed() == [0, 0]
    assert sorted(job.published()) == ["step-1/shard-0", "step-1/shard-1"]


@slow
def test_a_shared_folder_that_cannot_be_saved_is_left_as_it_is(local_job):
    job = local_job(shared=True).start()
    job.do("echo 1 > model.pt; echo 1 > .konduktor-complete; sleep 0.05; echo 2 > model.pt")
    job.kill()
    assert job.start()[0].files()["model.pt"] == "2"
    assert "warning: the shared folder is left as it is" in job[0].log


@slow
def test_a_file_that_one_rank_rewrites_once_does_not_hold_back_later_steps(local_job):
    job = local_job(size=2, period=1).start()
    job.save(f"{STEP.format(1)}; echo 1 > metrics.json")
    job[0].do("echo 2 > metrics.json")
    job.do(STEP.format(2))
    job.crash()
    assert job.start()[0].files().items() >= {"step-2/shard-1": "2", "metrics.json": "2"}.items()


@slow
def test_other_files_with_a_step_in_their_name_do_not_hide_an_unfinished_step(local_job):
    job = local_job(size=2).start()
    job.do(STEP.format(100))
    job[0].do(f"echo x > sample_step_150.png; {STEP.format(200)}")
    job.crash()
    assert sorted(job.start()[0].files()) == ["sample_step_150.png", "step-100/shard-0", "step-100/shard-1"]


@slow
def test_a_folder_that_rank_0_renames_gets_a_warning(local_job):
    job = local_job(size=2, period=1).start()
    job.do("mkdir tmp-step-5; echo 5 > tmp-step-5/shard-$RANK")
    job[0].do("mv tmp-step-5 step-5")
    job[0].wait_for(
        "warning: rank 0 has renamed tmp-step-5, but the files of rank 1 in it are on another node"
    )
