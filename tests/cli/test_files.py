"""Tests the commands render and validate, and the flags that override a task file."""

import subprocess
import sys
from argparse import ArgumentParser

import pytest
import yaml

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor.cli.definition import commands
from airflow_provider_konduktor.cli.task_flags import task_arguments
from sandbox import airflow_home
from sandbox.layout import PROJECT
from tests.support.jobs import job_of, pod_of

TASK = """
run: echo {{ params.word }}
envs: {A: file, B: file, C: file, RUN: "{{ run_id }}"}
resources: {image_id: "busybox:1.37", disk_size: 10}
"""


def test_render_takes_konduktors_flags(cli):
    cli.write("tasks/a.yaml", TASK)
    cli.write("code/train.py", "")
    cli.write(".env", "# Both.\nexport A=dotenv\nB='${HOME} # 1.10'\n")
    cli.env["FROM_SHELL"] = "{{ 6 * 7 }}"
    flags = """
        --name trial --workdir code --num-nodes 2 --max-restarts 3 --completions 4 --cpus 2 --memory 8
        --gpus H100:8 --image-id python:3.12-slim --env A=flag --env FROM_SHELL --env-file .env
        --var params.word=1.10 -n ml
    """
    done = cli("render", "tasks/a.yaml", *flags.split(), "--output", "json")
    scripts, *_, jobset = done.json
    [main] = pod_of(jobset)["containers"]
    env = {each["name"]: each.get("value") for each in main["env"]}
    assert (jobset["metadata"]["name"][:6], jobset["metadata"]["namespace"]) == ("trial-", "ml")
    assert (job_of(jobset)["parallelism"], job_of(jobset)["completions"]) == (2, 4)
    assert (job_of(jobset)["backoffLimitPerIndex"], main["image"]) == (3, "python:3.12-slim")
    assert main["resources"]["limits"] == {"cpu": "2", "memory": "8Gi", "nvidia.com/gpu": "8"}
    assert [env[name] for name in ("A", "B", "C", "FROM_SHELL")] == [
        "flag",
        "$${HOME} # 1.10",
        "file",
        "{{ 6 * 7 }}",
    ]
    assert (scripts["stringData"]["run.sh"], main["workingDir"]) == ("echo 1.10", "/konduktor/workdir")
    assert "Warning: tasks/a.yaml:4: resources.disk_size is ignored" in done.err


def test_a_dry_run_prints_yaml_and_no_secret(cli):
    cli.write("a.yaml", TASK + "secrets: {KEY: canary-value}")
    done = cli("launch", "a.yaml", "--dryrun", "-y")
    assert [each["kind"] for each in yaml.safe_load_all(done.out)] == ["Secret", "Secret", "JobSet"]
    assert "canary" not in done.out
    assert "Y2FuYXJ5" not in done.out


def test_validate_reports_each_file_with_its_lines(cli):
    cli.write("pipeline.yaml", f"name: steps\n---{TASK}---{TASK}num_nodes: 0\n")
    cli.write("unknown.yaml", TASK + "num_nodes: {{ params.nodes }}")
    good = [str(PROJECT / "example_dags/tasks" / name) for name in ("train_digits.yaml", "train_line.yaml")]
    reports = cli(
        "validate", *good, "pipeline.yaml", "unknown.yaml", "absent.yaml", "-o", "json", code=2
    ).json
    assert [each["valid"] for each in reports] == [True, True, False, False, False]
    assert reports[2]["errors"][0].startswith("pipeline.yaml:10: num_nodes")
    assert reports[3]["errors"][-1].endswith("Give it with --var.")
    assert "cannot read the task file" in reports[4]["errors"][0]
    assert cli("validate", "unknown.yaml", "--var", "params.nodes=2").out.startswith(
        "unknown.yaml is valid.\n  Warning:"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "UNSET_HERE"], "this shell has no such variable"),
        (["--env-file", "absent"], "cannot read the env file"),
        (["--env-file", ".env"], ".env:3: this is not NAME=VALUE"),
        (["--var", "nodes"], "--var takes a name, = and a value"),
        (["--workdir", ""], "--workdir cannot be empty"),
    ],
)
def test_the_error_names_an_invalid_flag(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("A=1\n\nnot a pair\n")
    parser, [launch] = ArgumentParser(), [each for each in commands()[0].subcommands if each.name == "launch"]
    for each in launch.args:
        each.add_to_parser(parser)
    with pytest.raises(SpecError, match=message):
        task_arguments(parser.parse_args(["a.yaml", *flags]), will_launch=True)


def test_another_airflow_command_loads_only_the_definitions(cli):
    command = [sys.executable, "-v", "-m", "airflow", "version"]
    done = subprocess.run(
        command, env=airflow_home.environment(cli.env), capture_output=True, text=True, check=True
    )
    loaded = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    ours = {name.partition(".")[2] for name in loaded if name.startswith("airflow_provider_konduktor.")}
    assert ours == {"provider_info", "cli", "cli.definition"}
