"""Tests what the task's log, error and XComs say when a rank fails or resumes, with real pods."""

import os
import pty
import subprocess
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import JobFailed
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._runtime.reporting import log_event
from sandbox import airflow_home
from tests.support.cli import Cli
from tests.support.jobs import HOLD, Pods, task
from tests.support.training import Launch

RAISE = r"printf 'Traceback (most recent call last):\n  File \"t.py\"\n%s\n' "


@pytest.fixture
def start(kube, s3, connection):
    bucket = {"bucket": s3.url, "storage_conn_id": connection(**s3.connection)}
    conn_id = connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace, **bucket)
    return lambda run, **keys: Launch(conn_id, task(run, **keys)).begin()


def test_a_failure_is_logged_while_the_others_still_run_and_its_outputs_are_kept(start, kube, s3):
    run = f"""
        echo $RANK > $KONDUKTOR_OUTPUT_DIR/profile.json
        [ $RANK = 0 ] || {{ {HOLD}; {RAISE} 'ValueError: bad shard'; exit 1; }}
        trap '' TERM; echo ready; until [ -e /tmp/end ]; do sleep 0.1; done
    """
    launch = start(run, num_nodes=2)
    launch.wait_for("ready")
    name = Pods(kube).pod_name(0)
    Pods(kube).release(1)
    launch.wait_for("Rank 1 on node sandbox has failed: ValueError: bad shard")
    kube("exec", name, "--", "touch", "/tmp/end", check=False)
    with pytest.raises(
        JobFailed, match=r"failed: ValueError: bad shard\. Rank 1 on node sandbox ended with exit"
    ):
        launch.result()
    failure = launch.xcoms["failure"]
    assert failure["exception"] == "ValueError: bad shard"
    assert s3.texts(failure["output_uri"])["rank-1/profile.json"] == "1\n"
    assert failure["output_uri"] in failure["summary"]


@pytest.mark.slow
def test_a_rank_that_only_lost_its_peer_is_not_blamed_although_it_failed_first(start, kube, s3):
    run = f"""
        echo $RANK > $KONDUKTOR_OUTPUT_DIR/log
        [ $RANK = 1 ] || {{ {HOLD}; {RAISE} 'RuntimeError: Connection reset by peer'; exit 1; }}
        {RAISE} 'KeyError: 7'; sleep 999
    """
    launch = start(run, num_nodes=2)
    Pods(kube).wait_for_line("KeyError: 7", 1)
    Pods(kube).release(0)
    with pytest.raises(JobFailed):
        launch.result()
    failure = launch.xcoms["failure"]
    assert (failure["rank"], failure["exception"]) == (1, "KeyError: 7")
    assert {"rank-0/log", "rank-1/log"} <= s3.texts(failure["output_uri"]).keys()


@pytest.mark.slow
def test_a_failed_pod_is_held_and_exec_has_the_variables_of_run(start, kube, tmp_path):
    run = f"[ $RANK = 1 ] || sleep 999; {RAISE} 'E: e'; exit 3"
    launch = start(run, num_nodes=2, envs={"WORD": "it's"}, job_config={"hold_failed_seconds": 600})
    command = launch.wait_for("Rank 1 is held for up to 600 s").partition("airflow konduktor ")[2].split()
    cli = Cli(tmp_path)
    cli.connect(kube)
    assert "get and create on pods/exec" in cli(*command, code=3).err
    command += ["--kubeconfig", str(kube.kubeconfig)]
    done = cli(*command, "-c", 'echo "$WORD $RANK $WORLD_SIZE $MASTER_ADDR"; echo err >&2; exit 9', code=9)
    assert done.out == f"it's 1 2 {Pods(kube).pod(0)['status']['podIP']}\n"
    assert done.err.endswith("err\n")
    assert "The running ranks are 0, 1." in cli(*command, "--rank", "5", code=4).err

    program, env = [airflow_home.BIN / "airflow", "konduktor", *command], airflow_home.environment(cli.env)
    piped = subprocess.run([*program, "-c", "wc -c"], input=bytes(300_000), env=env, capture_output=True)
    assert piped.stdout == b"300000\n"
    terminal, device = pty.openpty()
    with subprocess.Popen(program, env=env, stdin=device, stdout=device) as shell:
        os.write(terminal, b"[ -t 0 ] && touch /konduktor/state/release; exit 7\n")
    os.close(terminal)
    os.close(device)
    assert shell.returncode in (7, 137), "The pod may end before the shell has exited."
    with pytest.raises(JobFailed, match=r"E: e\. Rank 1 on node sandbox ended with exit code 3"):
        launch.result()


def test_a_half_written_step_costs_no_restart_and_the_final_folder_can_be_mounted(start, kube):
    run = f"""
        cd $KONDUKTOR_CHECKPOINT_DIR
        case $RESTART_ATTEMPT in
            0) mkdir step-1 step-2; echo 1 | tee step-1/weights step-1/state > step-2/weights
               echo ready; {HOLD} ;;
            *) cat $(ls -d step-* | tail -n 1)/state > model ;;
        esac
    """
    launch = start(run)
    launch.wait_for("] ready")
    kube.evict(Pods(kube).pod_name(0))
    job = launch.result()
    assert job["restarts"] == 2
    assert launch.lines("warning: run failed on the last checkpoint that it restored")
    reader = start(
        'cp /last/model "$KONDUKTOR_OUTPUT_DIR/result.json"', file_mounts={"/last": job["checkpoint_uri"]}
    )
    assert (reader.result()["result"], reader.result()["checkpoint_uri"]) == (1, None)


@pytest.mark.slow
def test_a_claim_as_the_checkpoint_folder_is_shared_by_the_ranks_and_not_with_other_work(start, kube, s3):
    kind = {"accessModes": ["ReadWriteMany"], "storageClassName": kube.namespace}
    disk = {"hostPath": {"path": f"/run/{kube.namespace}", "type": "DirectoryOrCreate"}}
    volume = {"metadata": {"name": kube.namespace}, "spec": kind | disk | {"capacity": {"storage": "1Gi"}}}
    kube.post("/api/v1/persistentvolumes", volume)
    claim = {
        "metadata": {"name": "checkpoints"},
        "spec": kind | {"resources": {"requests": {"storage": "1Gi"}}},
    }
    kube.request("POST", "persistentvolumeclaims", body=claim)
    run = """
        cd $KONDUKTOR_CHECKPOINT_DIR; echo $KONDUKTOR_JOB_NAME >> shard-$RANK
        until [ -e shard-0 ] && [ -e shard-1 ]; do sleep 0.1; done
    """
    for _ in range(2):
        job = start(run, num_nodes=2, volumes={"/konduktor/checkpoint": "checkpoints"}).result()
        assert s3.texts(job["checkpoint_uri"]) == dict.fromkeys(("shard-0", "shard-1"), f"{job['name']}\n")


@pytest.mark.slow
def test_a_progress_bar_shows_in_the_log_and_is_not_silence(start, kube):
    run = r"n=0; until [ -e /tmp/end ]; do printf '\rstep %s' $((n += 1)); sleep 0.05; done"
    launch = start(run, job_config={"stall_seconds": 8})
    launch.wait_for("] step ", count=8)
    Pods(kube).shell(0, "touch /tmp/end")
    launch.result()
    steps = [int(line.rpartition(" ")[2]) for line in launch.lines("] step ")]
    assert steps == sorted(steps)
    assert len(steps) < steps[-1] / 5


def test_a_pods_warning_is_a_warning_in_the_task_log_even_in_a_burst():
    log, warning = Mock(), "konduktor: warning: the work starts from the beginning"
    log_event(log, Output("rank 0", [*["step"] * 60, warning, "step"], "key", Cursor()))
    assert [call[0] for call in log.mock_calls] == ["info", "warning", "info"]
    log.warning.assert_called_once_with("%s", f"[rank 0] {warning}")
