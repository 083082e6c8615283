"""Tests a trainer that changes a file after the folder was listed, and before the file is copied."""

import pytest

from sandbox import busybox

pytestmark = pytest.mark.slow
SAVE = "echo {0} | tee model.pt > optimizer.pt; sleep 0.02; echo {0} > .konduktor-complete; sleep 0.02"


@pytest.mark.parametrize("change", ["echo 3 > optimizer.pt", "echo 3 > new.tmp; mv new.tmp optimizer.pt"])
def test_a_marked_checkpoint_is_not_saved_with_a_file_of_the_next_step(local_job, change):
    job = local_job().start()
    job.do(SAVE.format(1))
    job.evict()
    job.start().do(SAVE.format(2))
    tar = job.folder / "tools/tar"
    tar.unlink()
    tar.write_text(f'#!/bin/sh\n[ "$3" != -cf ] || (cd "$2"; {change})\nexec {busybox.program()} tar "$@"\n')
    tar.chmod(0o755)
    job.crash()
    assert job[0].files()["optimizer.pt"] == "3"
    assert job.start()[0].files() == dict.fromkeys(("model.pt", "optimizer.pt", ".konduktor-complete"), "1")
