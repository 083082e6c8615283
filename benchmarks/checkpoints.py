"""Measure a rank's save, restore and upload of outputs, each beside a bare `rclone copy`."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure
from sandbox import lifecycle
from sandbox.buckets import Buckets
from sandbox.layout import Layout
from tests.support.buckets import S3Prefix
from tests.support.local_job import LocalJob, in_sandbox_network, rclone

# The number is even, so that each side goes first equally often.
RUNS = 6
GOAL = 1.2
NAMES = ("Saving a checkpoint of 2 GiB", "Restoring a checkpoint of 2 GiB", "Uploading 10,000 small outputs")


def figures() -> Iterator[Figure]:
    with lifecycle.running(layout := Layout()):
        lifecycle.add(layout, "s3")
        runs = [_measure(S3Prefix(Buckets.of(layout)), bare_first=run % 2 == 0) for run in range(RUNS)]
    for name, pairs in zip(NAMES, zip(*runs, strict=True), strict=True):
        ours, peer = zip(*pairs, strict=True)
        yield Figure(name, "s", ours, "A bare `rclone copy`", peer, GOAL)


def _measure(s3: S3Prefix, bare_first: bool) -> list[tuple[float, float]]:
    """Return our time and the peer's, for each of NAMES."""

    def compare(ours: Callable[[], float], bare: Callable[[], float]) -> tuple[float, float]:
        steps = {"ours": ours, "bare": bare}
        times = {}
        for name in sorted(steps, reverse=not bare_first):
            # Otherwise one step would pay for writing the files of the step before it to the disk.
            os.sync()
            times[name] = steps[name]()
        return times["ours"], times["bare"]

    def time_restore() -> float:
        rank = job.start(wait=False)[0]
        rank.wait_until((rank.home / "state/checkpoint").exists, "the restore to begin")
        seconds = _seconds(partial(rank.wait_until, (rank.home / "running").exists, "run to start"))
        _delete_checkpoint(rank.folder)
        return seconds

    def time_bare_restore() -> float:
        seconds = time_rclone("copy", f"{s3.url}/bare", Path(scratch, "bare"))
        _delete_checkpoint(Path(scratch, "bare"))
        return seconds

    def time_rclone(*words: object) -> float:
        command = [*in_sandbox_network(), rclone(), "--config=/dev/null", *map(str, words)]
        return _seconds(partial(subprocess.run, command, env=job.env, check=True))

    with tempfile.TemporaryDirectory() as scratch:
        job = LocalJob(Path(scratch), s3).start()
        for index in range(4):
            with (job[0].folder / f"shard-{index}.pt").open("wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(512))
        bare_save = partial(time_rclone, "copy", job[0].folder, f"{s3.url}/bare")
        save = compare(partial(_seconds, job.crash), bare_save)
        _delete_checkpoint(job[0].folder)
        restore = compare(time_restore, time_bare_restore)
        for index in range(10_000):
            (job[0].home / f"output/{index}.json").write_bytes(os.urandom(1000))
        bare_upload = partial(time_rclone, "copy", job[0].home / "output", f"{s3.url}/small")
        outputs = compare(partial(_seconds, job.succeed), bare_upload)
        assert len(s3.names("outputs")) == 10_000
        time_rclone("delete", s3.url)
    return [save, restore, outputs]


def _delete_checkpoint(folder: Path) -> None:
    """Check and delete the files. A copy that stays in the page cache slows down the next download."""
    files = list(folder.iterdir())
    assert [file.stat().st_size for file in files] == [512 << 20] * 4
    for file in files:
        file.unlink()


def _seconds(step: Callable[[], object]) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began
