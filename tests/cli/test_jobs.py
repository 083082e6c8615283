"""Tests the commands launch, status, logs, stop, start and down."""

import json
import signal

import pytest

from tests.support.jobs import HOLD, Pods, task

# Tests that a shell started in the background inherit an ignored SIGINT, and would pass that on to the
# commands. This makes Ctrl-C work as it does in a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.slow
def test_a_job_is_launched_suspended_resumed_and_deleted_and_its_log_stays_readable(cli, kube, victoria):
    cli.connect(kube, log_store="victorialogs")
    cli.write("a.yaml", task(f"echo $WORD from $RANK; {HOLD}", name="train", num_nodes=2))
    name = cli("launch", "a.yaml", "--env", "WORD=hello", "--detach-run").out.strip()
    pods = Pods(kube)
    for rank in range(2):
        victoria.wait_for(pods.pod_name(rank), f"hello from {rank}")
    heading, row = cli("status").rows
    assert (
        dict(zip(heading, row, strict=True)).items()
        >= {"NAME": name, "STATE": "Running", "NODES": "2"}.items()
    )
    assert cli("logs", "train", "--rank", "1").out == "hello from 1\n"

    assert cli("stop", name).out == f"{name} is suspended, and its pods have stopped.\n"
    stopped = cli("status", name, "--output", "json").json
    # An earlier note may say that Kubernetes has counted the suspension as a restart.
    assert (stopped["state"], stopped["notes"][-1]) == ("Suspended", "It is suspended.")
    assert cli("start", name).out == f"{name} is resumed.\n"
    assert kube.get("jobsets")[0]["spec"]["suspend"] is False

    done = cli("down", "misspelt", name, "--output", "json", code=4)
    assert [(each["name"], each["done"]) for each in done.json] == [("misspelt", False), (name, True)]
    assert kube.names("jobsets,pods") == []
    folder = cli.folder / "konduktor_logs" / name
    assert cli("logs", name, "--sync-down").out == f"{folder}\n"
    assert (folder / "rank-0.log").read_text().startswith("hello from 0\n")
    first = cli("logs", "train", "--follow", "--output", "json", code=4).out.splitlines()[0]
    assert json.loads(first) == {"rank": 0, "line": "hello from 0"}


@pytest.mark.slow
def test_launch_follows_its_job_and_its_exit_code_reflects_the_outcome(cli, kube):
    cli.connect(kube)
    run = 'echo working; echo \'{"score": 1}\' > "$KONDUKTOR_OUTPUT_DIR/result.json"; exit {{ params.code }}'
    cli.write("a.yaml", task(run))
    assert "With no DAG, give such a value with --var." in cli("launch", "a.yaml", code=2).err
    done = cli("launch", "a.yaml", "--var", "params.code=0", "--output", "json")
    assert (done.json["state"], done.json["result"], "working" in done.err) == (
        "Completed",
        {"score": 1},
        True,
    )
    done = cli("launch", "a.yaml", "--var", "params.code=7", "--name", "bad", code=1)
    assert (done.out, "rank 0 on node sandbox ended with exit code 7" in done.err) == ("working\n", True)
    assert "ended with exit code 7" in cli("status", "bad").out
    assert "unable to parse" in cli("status", "--selector", "a b==", code=2).err
    assert (
        "InvalidImageName"
        in cli("launch", "a.yaml", "--var", "params.code=0", "--image-id", "A:B:c", code=1).err
    )
    assert len([each for each in kube.get("jobsets") if "deletionTimestamp" not in each["metadata"]]) == 2


def test_ctrl_c_leaves_the_job_running_and_says_how_to_delete_it(cli, kube, launch):
    cli.connect(kube)
    job = launch(f"echo running; {HOLD}")
    with cli.start("logs", job.name, "--follow") as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1]
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert err.endswith(f"To end it: airflow konduktor down {job.name} -n {kube.namespace}\n")
    assert job.hook.get_job(job.name).state == "Running"


def test_launch_detects_a_failure_that_later_commands_hide_and_quotes_template_values(cli, kube):
    cli.connect(kube)
    cli.write("a.yaml", task("echo {{ params.x }}\nsh -c 'exit 3' | tee log\necho done"))
    done = cli("launch", "a.yaml", "--var", "params.x=a; echo INJ", code=1)
    assert done.out.splitlines()[:2] == ["a; echo INJ", "done"]
    assert "ended with exit code 3" in done.err
