"""Plays random writes and faults against the protocol. The seed in a test's id repeats its sequence.

The trainer writes two files a step on each rank, in any order, and a fault may come between any two writes.
"""

import random
import signal
from functools import partial

import pytest

pytestmark = pytest.mark.slow
RANKS, FILES, FAULTS = 2, ("model", "optimizer"), 5
WRITES = [(rank, name) for rank in range(RANKS) for name in FILES]


class StepFolders:
    """Writes a folder for each step, and has rank 0 delete the one before."""

    keeps_whole_steps = True

    def write(self, job, rank, name, step):
        job[rank].do(f"mkdir -p step-{step}; echo {step} > step-{step}/{name}-{rank}.pt")

    def finish(self, job, step):
        job[0].do(f"rm -rf step-{step - 1}")

    def load(self, rank):
        """Return the step that the rank finds, or None if loading it would raise."""
        steps = [int(path.name[5:]) for path in rank.folder.glob("step-*")]
        if not steps:
            return 0
        found = [rank.files().get(f"step-{max(steps)}/{name}-{n}.pt") for n, name in WRITES]
        return max(steps) if found == [str(max(steps))] * len(WRITES) else None


class FixedNamesWithMarker:
    """Rewrites the same files in place, and then the marker. A mix of steps would load with no error."""

    keeps_whole_steps = False

    def write(self, job, rank, name, step):
        job[rank].do(f"echo {step} > {name}-{rank}.pt")

    def finish(self, job, step):
        # A file's ctime has the resolution of the kernel's tick, and a real step takes longer than that.
        job.do(f"echo {step} > .konduktor-complete; sleep 0.02")

    def load(self, rank):
        [step] = {rank.files().get(f"{name}-{n}.pt", "0") for n, name in WRITES}
        return int(step)


def start_and_load(job, trainer):
    """Start attempts until one can load what it restored, and return its step."""
    while True:
        [step] = {trainer.load(rank) for rank in job.start().ranks}
        if step is not None:
            return step
        assert job.crash() == [213] * RANKS, "A half-written step has used up a restart."


def cause_fault(job, chance):
    """End the attempt, and return whether every rank had the time to save."""
    fault, rank = chance.choice(["evict", "crash", "kill one", "kill all"]), chance.randrange(RANKS)
    if fault == "kill one":
        job[rank].signal(signal.SIGKILL)
        job.evict(rank)
    elif fault == "kill all":
        job.kill()
    else:
        getattr(job, fault)(rank)
    return fault in ("evict", "crash")


@pytest.mark.parametrize(
    "trainer", [StepFolders(), FixedNamesWithMarker()], ids=lambda each: type(each).__name__
)
@pytest.mark.parametrize("seed", range(3))
def test_every_restore_is_one_whole_step_and_none_that_was_saved_is_lost(local_job, trainer, seed):
    chance, job = random.Random(seed), local_job(size=RANKS, period=1)
    job.start()
    step = saved = 0
    for _ in range(FAULTS):
        if step == 0:  # A trainer that uses the marker writes it once before its first checkpoint.
            trainer.finish(job, 0)
        job.do("exec 3>> events.out.tfevents.$RANK")
        for _ in range(chance.randint(1, 3)):
            step += 1
            for rank, name in chance.sample(WRITES, len(WRITES)):
                trainer.write(job, rank, name, step)
                job[rank].do(f"sleep {chance.choice([0, 0, 0.1, 0.7])}")
            trainer.finish(job, step)
            if chance.random() < 0.4:
                job[0].wait_until(partial(has_saved, job, step), f"a save of step {step}")
                saved = step
            job.do("echo loss >&3")
        unfinished = chance.sample(WRITES, chance.randrange(len(WRITES)))
        for rank, name in unfinished:
            trainer.write(job, rank, name, step + 1)
        if cause_fault(job, chance) and (trainer.keeps_whole_steps or not unfinished):
            saved = step
        restored = start_and_load(job, trainer)
        assert saved <= restored <= step
        step = saved = restored


def has_saved(job, step):
    head = (job[0].home / "state/checkpoint/head").read_text()
    files = (path for n, name in WRITES for path in job[n].folder.rglob(f"{name}-{n}.pt"))
    times = [path.stat().st_ctime_ns for path in files if path.parent.name in ("checkpoint", f"step-{step}")]
    return all(f"|{time // 10**9}.{time % 10**9:09}|" in head for time in times)
