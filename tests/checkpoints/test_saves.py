"""Tests what one rank saves and restores."""

import os
import shutil
import subprocess

import pytest

from tests.support.local_job import SAVED

slow = pytest.mark.slow


def test_an_open_log_is_carried_along_and_a_crash_keeps_the_checkpoint_from_just_before_it(local_job):
    job = local_job(period=1).start()
    job.do("exec 3> events.out.tfevents.1; echo loss >&3; echo 1 > last.ckpt")
    job[0].wait_for(f"{SAVED}: last.ckpt (2 files, 7 B in all)")
    job.do("echo 2 > last.ckpt")
    assert job.crash() == [1]
    assert job.start()[0].files() == {"events.out.tfevents.1": "loss", "last.ckpt": "2"}
    assert "warning" not in job[0].log
    assert job[0].log.endswith(
        f" UTC in {job.env['_KONDUKTOR_CHECKPOINTS']}: last.ckpt (2 files, 7 B in all)\n"
    )


BUSY = {
    "a log of any name that is held open": "exec 3> history; (while echo x; do sleep 0.02; done >&3 &)",
    "a log of any name that is appended to": "(while echo x >> history; do sleep 0.02; done &)",
    "a status that is rewritten all the time": "(while echo x 1<> history; do sleep 0.02; done &)",
    "a file that is replaced all the time": "(while echo x > t; mv t history; do sleep 0.02; done &)",
}


@slow
@pytest.mark.parametrize("busy", BUSY.values(), ids=BUSY)
def test_a_busy_file_does_not_block_saves_and_is_saved_too(local_job, busy):
    job = local_job(period=1).start()
    job.do(f"{busy}; echo 1 > last.ckpt")
    head = job[0].home / "state/checkpoint/head"
    job[0].wait_until(lambda: "|history" in head.read_text() and "|last.ckpt" in head.read_text(), "a save")
    job.kill()
    files = job.start()[0].files()
    assert (files["last.ckpt"], set(files["history"].split())) == ("1", {"x"})


@slow
def test_a_large_file_that_is_replaced_during_every_upload_is_saved_whole(local_job):
    job = local_job(period=1).start(RCLONE_BWLIMIT="3M")
    job.do("(n=0; while n=$((n + 1)); do yes $n | head -n 5000000 > t; cat t > last.pt; sleep 1; done &)")
    job[0].wait_for(SAVED)
    job.kill()
    lines = job.start()[0].files()["last.pt"].split()
    assert (len(lines), len(set(lines))) == (5_000_000, 1)


def test_modes_links_empty_folders_odd_names_and_a_change_that_keeps_size_and_time_survive(local_job):
    def listing(rank):
        command = ["find", ".", "-mindepth", "1", "-printf", r"%y %m %p %l\n"]
        return sorted(subprocess.check_output(command, cwd=rank.folder).splitlines()), rank.files()

    job = local_job(period=1).start()
    job.save(
        "mkdir -p step1/empty ro; echo 1 > w; touch -d @0 w; ln -s step1 latest; ln -s '../a|b' ro/broken; "
        "echo k > key; chmod 600 key; chmod 555 ro; "
        r"for name in ' a b ' 'a|b' -n '#x' 'é日本' $'\xef\xbc\x8f' '[a]*' 'q'\''q' $'\xff'; do echo x > ./"
        '"$name"; done'
    )
    job.do("echo 2 > w; touch -d @0 w")
    before = listing(job[0])
    job.evict()
    assert listing(job.start()[0]) == before


ANSWERS = {
    "it saves, and exits with 143 at once": ("trap 'echo new > model.pt; exit 143' TERM", "new"),
    "it saves, and exits with 1 as a launcher does": ("trap 'echo new > model.pt; exit 1' TERM", "new"),
    "it has saved, and hangs until it is killed": ("echo new > model.pt; trap '' TERM", "new"),
    "it dies of the signal while it writes": ("exec 3> model.pt; echo half >&3", "old"),
    "it is killed while it writes": ("trap 'exec 3> model.pt; echo half >&3' TERM", "old"),
    "it has deleted the old one first": ("rm model.pt", "old"),
}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [pytest.param(*case, id=name, marks=[slow] * (n > 0)) for n, (name, case) in enumerate(ANSWERS.items())],
)
def test_what_is_restored_after_sigterm(local_job, answer, expected):
    job = local_job(grace_seconds=5).start()
    job.do("echo old > model.pt")
    job.evict()
    job.start().do(answer)
    assert job.evict() == [213]
    assert job.start()[0].files() == {"model.pt": expected}


@slow
def test_three_saves_are_kept_and_a_file_that_has_not_changed_is_stored_once(local_job):
    job = local_job(period=1).start()
    job.do("echo same > tokenizer.bin")
    for step in range(5):
        job.save(f"echo {step} > model.pt")
    for line in range(3):
        job.save(f"echo {line} >> train.log")

    def names():
        return sorted(name.partition("/")[2] for name in job.stored("data"))

    job[0].wait_until(lambda: names() == [*["model.pt"] * 3, "tokenizer.bin", "train.log"], "old saves to go")
    job[0].wait_until(lambda: len(job.stored("index/saves")) == 3, "old indexes to go")


@slow
def test_progress_that_was_not_saved_is_a_warning(local_job):
    job = local_job(period=1).start()
    job.kill()
    assert "warning: the last attempt left no checkpoint" in job.start()[0].log
    job.save("echo 1 > model.pt")
    job.kill()
    assert "warning: what the last attempt did after its last save is lost" in job.start()[0].log


@slow
def test_a_name_with_a_line_break_is_left_out_with_a_warning(local_job):
    job = local_job().start()
    job.do(r"echo 1 > model.pt; echo x > $'a\nb'")
    job.evict()
    assert "cannot be saved: a name has a control character" in job[0].log
    assert job.start()[0].files() == {"model.pt": "1"}


@slow
def test_a_save_that_has_lost_a_file_is_not_restored(local_job, s3):
    job = local_job().start()
    job.do("echo 1 > a; echo 2 > b")
    job.evict()
    for name in filter(lambda name: name.endswith("/b"), s3.names()):
        s3.remove(name)
    assert job.start(wait=False)[0].wait() == 1
    assert "/b is missing. To start afresh, remove s3://" in job[0].log


@slow
def test_a_listing_that_fails_removes_no_save(local_job):
    job = local_job(period=1).start()
    job.save("echo 1 > a.pt")
    link = job[0].home / "state/rclone/rclone"
    wrapper = link.with_name("wrapper")
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *lsf*/konduktor) echo refused >&2; exit 1; esac\nexec {link.resolve()} "$@"'
    )
    wrapper.chmod(0o755)
    shutil.move(wrapper, link)
    job.save("echo 2 > b.pt")
    job[0].wait_for("refused")
    job.kill()
    assert job.start()[0].files() == {"a.pt": "1", "b.pt": "2"}


@slow
def test_a_marker_says_which_files_are_whole(local_job):
    job = local_job().start()
    job.do("mkdir step-1; echo 1 | tee step-1/a step-1/b > .konduktor-complete")
    job.do("sleep 0.05; mkdir step-2; echo 2 > step-2/a")
    job.crash()
    assert sorted(path.name for path in job.start()[0].folder.iterdir()) == [".konduktor-complete", "step-1"]
    job.do("sleep 0.05; echo 3 > step-1/a")
    job.crash()
    assert "step-1/a has changed since .konduktor-complete was written" in job[0].log
    assert job.start()[0].files()["step-1/a"] == "1"


@slow
def test_files_that_are_added_after_the_marker_do_not_hold_back_what_it_marked(local_job):
    job = local_job().start()
    job.do("seq 1000 > model.pt; echo 1 > .konduktor-complete; sleep 0.05")
    job.do("echo 1 > scores.json; seq 500 > model.pt.tmp")
    job.crash()
    assert sorted(job.start()[0].files()) == [".konduktor-complete", "model.pt"]


@slow
def test_a_step_with_a_file_that_was_cut_short_is_left_out_whole(local_job):
    job = local_job().start()
    job.do("mkdir step-1 step-2; echo 1 | tee step-1/model.pt > step-2/model.pt; exec 3> step-2/optimizer.pt")
    job.evict()
    assert [path.name for path in job.start()[0].folder.iterdir()] == ["step-1"]


@slow
def test_a_file_that_was_once_open_for_long_is_still_a_checkpoint(local_job):
    job = local_job(period=1).start()
    job.do("exec 3> model; echo 1 >&3")
    job.wait_until_saved()
    job.do("exec 3>&-; echo 2 > model")
    job[0].wait_for(f"{SAVED}: model")


def test_a_save_of_version_1_is_restored_and_goes_once_three_saves_follow(local_job, s3):
    """The later round lacks rank 1's marker, so it does not count."""
    job = local_job(period=1).start()
    job.kill()
    root = job.env["_KONDUKTOR_CHECKPOINTS"].removeprefix(f"{s3.url}/")
    for name in s3.names(root):
        s3.remove(f"{root}/{name}")
    old, new = "000001-0000000600-aaaa", "000002-0000001200-bbbb"
    stored = {
        f"data/{old}-0/step-1/model": "whole",
        f"data/{old}-0/last.rclonelink": "step-1/model",
        f"data/{old}-1/step-1/shard": "whole",
        f"data/{new}-0/model": "later",
        f"rounds/{old}/0_2_{old}-0_2_c0de_e4f5_1798000000": "",
        f"rounds/{old}/1_2_{old}-1_1_c0de_e4f5_1798000000": "",
        f"rounds/{new}/0_2_{new}-0_1_c0de_e4f5_1798000600": "",
    }
    for name, text in stored.items():
        s3.put(f"{root}/konduktor/{name}", text.encode())
    for _ in range(2):
        job.kill()
        assert job.start()[0].files() == {"step-1/model": "whole", "step-1/shard": "whole"}
        assert os.readlink(job[0].folder / "last") == "step-1/model"  # noqa: PTH115
        assert "resuming from the checkpoint of 2026-12-23 04:26:40 UTC" in job[0].log
        assert "the code and envs and num_nodes changed" in job[0].log
    for step in range(2, 5):
        job.save(f"rm -r *; mkdir step-{step}; echo {step} > step-{step}/model")
    job[0].wait_until(lambda: not any("aaaa" in name or "bbbb" in name for name in job.stored()), "it to go")
