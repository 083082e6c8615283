"""Tests what happens when `run` fails on the checkpoint that it restored."""

import pytest

FREE_RESTART = 213
slow = pytest.mark.slow


def test_a_half_written_step_is_set_aside_although_no_earlier_save_exists(local_job):
    job = local_job().start()
    job.do("mkdir step-1 step-2; echo 1 | tee step-1/weights.bin > step-1/state.json")
    job.do("echo 2 > step-2/weights.bin")
    job.evict()
    assert "step-2/weights.bin" in job.start()[0].files()
    job.do("echo started >> train.log; echo 'lr: 1' > hparams.yaml")
    assert job.crash() == [FREE_RESTART]
    assert "starts again from an earlier one. That does not count towards max_restarts" in job[0].log
    assert job.start()[0].files() == {
        "step-1/weights.bin": "1",
        "step-1/state.json": "1",
        "train.log": "started",
    }
    assert not (job[0].folder / "step-2").exists()
    assert "warning: run failed on the last checkpoint that it restored" in job[0].log
    assert "the work goes back to step-1 (3 files" in job[0].log


@slow
def test_a_half_written_first_step_leads_back_to_the_beginning(local_job):
    job = local_job(period=1).start()
    for name in "abcd":
        job.save(f"mkdir -p checkpoint-10; echo half > checkpoint-10/{name}.bin")
    job.evict()
    while job.start()[0].files():
        assert job.crash() == [FREE_RESTART]
    assert list(job[0].folder.iterdir()) == []
    assert "the work goes back to the beginning" in job[0].log


@slow
def test_when_every_save_fails_the_failure_counts_and_the_newest_is_restored_again(local_job):
    job = local_job(period=1).start()
    for step in range(1, 5):
        job.save(f"echo {step} > model.pt")
    job.evict()
    seen = [(job.start()[0].files()["model.pt"], job.crash(code=7)) for _ in range(5)]
    assert seen == [("4", [FREE_RESTART]), ("3", [FREE_RESTART]), ("2", [7]), ("4", [7]), ("4", [7])]
    job.sequence += 1
    assert (job.start()[0].files()["model.pt"], job.crash()) == ("4", [FREE_RESTART])


@slow
def test_a_later_job_starts_from_the_newest_save_if_an_earlier_one_led_nowhere(local_job):
    job = local_job(period=1).start()
    for step in (1, 2):
        job.save(f"echo {step} > model.pt")
    job.evict()
    job.start().crash()
    job.start().save("echo waiting > train.log")
    job.evict()
    assert job.start()[0].files()["model.pt"] == "1"
    job.evict()
    job.sequence += 1
    assert job.start()[0].files() == {"model.pt": "2", "train.log": "waiting"}


@slow
def test_a_small_file_that_the_trainer_writes_as_it_starts_is_no_new_checkpoint(local_job):
    job = local_job(period=1).start()
    for step in (1, 2):
        job.save(f"yes {step} | head -n 1000 > model.pt")
    job.evict()
    job.start().save("echo 1 > started")
    assert job.crash() == [FREE_RESTART]
    assert job.start()[0].files()["model.pt"][0] == "1"


@slow
def test_a_crash_after_a_new_checkpoint_counts_although_its_index_is_longer_than_a_pipe_holds(local_job):
    job = local_job().start()
    job.do("echo 1 > step-1.pt; echo 2 > step-2.pt")
    job.evict()
    job.start().do(f"mkdir step-3; for n in $(seq 400); do echo 3 > step-3/{'a' * 200}-$n.pt; done")
    assert job.crash(code=9) == [9]


@slow
@pytest.mark.parametrize(("has_written", "code"), [(True, 9), (False, FREE_RESTART)])
def test_a_rank_that_fails_asks_rank_0_whether_there_is_a_new_checkpoint(local_job, has_written, code):
    job = local_job(size=2).start()
    job[0].do("echo 1 > step-1.pt; echo 2 > step-2.pt")
    job.evict()
    job.start()[0].do("echo 3 > step-3.pt" if has_written else ":")
    assert job.crash(1, code=9) == [FREE_RESTART, code]
    assert max(job.start()[1].files()) == ("step-3.pt" if has_written else "step-1.pt")


@slow
@pytest.mark.parametrize(
    "variables",
    [{"_KONDUKTOR_RECOVER_CODES": "3 75"}, {"_KONDUKTOR_LAST_ATTEMPT": "1"}],
    ids=["code", "last"],
)
def test_an_exit_code_that_asks_for_a_restart_and_the_last_attempt_keep_their_code(local_job, variables):
    job = local_job().start()
    job.do("echo 1 > step-1.pt; echo 2 > step-2.pt")
    job.evict()
    assert job.start(**variables).crash(code=75) == [75]
    assert max(job.start()[0].files()) == "step-2.pt"


@slow
def test_a_step_that_has_only_its_settings_is_set_aside_and_no_more(local_job):
    job = local_job().start()
    job.do("mkdir step-1 step-2; echo 1 > step-1/model.pt; echo {} > step-2/config.json")
    job.evict()
    job.start().crash()
    assert job.start()[0].files() == {"step-1/model.pt": "1"}


@slow
def test_a_small_part_of_a_later_step_does_not_cost_the_step_before_it(local_job):
    job = local_job(period=1).start()
    for step in (1, 2):
        job.save(f"rm -rf step-*; mkdir step-{step}; seq 1000 > step-{step}/model.pt")
    job.evict()
    job.start().do("mkdir step-3; echo 3 > step-3/rng.pt")
    job.evict()
    assert job.start().crash() == [FREE_RESTART]
    assert list(job.start()[0].files()) == ["step-2/model.pt"]
