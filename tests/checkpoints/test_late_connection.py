"""Tests a rank whose saver connects to rank 0 between a request and the wait for its answer."""

import subprocess

from airflow_provider_konduktor._core.manifests.parts import read_script

SCRIPT = """
    usleep() { sleep 0.01; }
    . "$state/ranks.sh"
    # Rank 1 connects while rank 0 takes the step itself.
    run_step() {
        (caller=1 detail=nonce; handle_saver) </dev/null >/dev/null 2>&1 &
        handler=$!
        until [ -e "$requests/1.connected" ]; do usleep; done
    }
    trap 'kill $handler' EXIT
    peers=1 round=1
    on_all_ranks look || echo "$cause"
"""


def test_the_round_fails_and_does_not_hang(tmp_path):
    (tmp_path / "ranks.sh").write_text(read_script("ranks.sh"))
    (tmp_path / "rank_list").write_text("nonce 127.0.0.1\n")
    (tmp_path / "requests").mkdir()
    command = ["env", f"state={tmp_path}", "timeout", "60", "bash", "-c", SCRIPT]
    assert (
        subprocess.check_output(command, text=True)
        == "on rank 1, the process that saves has only just connected\n"
    )
