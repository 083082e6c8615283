"""Tests for the environment that user code gets in a real pod."""

import base64
import json
import os

import pytest

from airflow_provider_konduktor import ResultError, render
from tests.support.jobs import task

NONROOT = "sandbox.invalid/busybox-nonroot:1"
RESULT = '"$KONDUKTOR_OUTPUT_DIR/result.json"'
AWKWARD = "$$ $$$ $(HOME) $(RANK) $$(RANK) ${HOME} `id` 'one' \"two\" \\n \\ %s\n"
AWKWARD += "second\r\n\tthird é 🙂 ${#a[@]}\n\n"


@pytest.mark.parametrize("image", ["busybox:1.37", "python:3.12-slim"])
def test_text_in_run_and_envs_arrives_unchanged(launch, image):
    run = f"base64 <<'END'\n{AWKWARD}END\necho --\nprintf %s \"$TEXT\" | base64\n"
    job = launch(run, envs={"TEXT": AWKWARD}, image_id=image)
    job.wait()
    assert [base64.b64decode(part).decode() for part in "".join(job.log(0)).split("--")] == [AWKWARD, AWKWARD]


def test_a_script_longer_than_any_argument_and_the_longest_variable_arrive_whole(launch):
    value = "$" * (131_071 - len("LONG="))
    job = launch(f"wc -c <<'END'\n{'x' * 200_000}\nEND\necho ${{#LONG}}", envs={"LONG": value})
    job.wait()
    assert job.log(0) == ["200001", str(len(value))]


def test_a_busybox_image_works_without_root_in_a_baseline_namespace(launch, kube, tmp_path):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=baseline")
    (tmp_path / "input").write_text("from the workdir\n")
    run = f"id -u; cat input made; echo more >> input && echo '{{\"ok\": true}}' > {RESULT}"
    job = launch(run, setup="echo from setup > made", num_nodes=2, image_id=NONROOT, workdir=str(tmp_path))
    assert job.wait().result == {"ok": True}
    assert job.log(1) == ["4321", "from the workdir", "from setup"]


def test_a_security_context_is_all_that_the_restricted_level_needs(kube, tmp_path):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    jobset = render(task("true", num_nodes=2, workdir=str(tmp_path)))[-1]
    spec = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kube.create(pod, "--dry-run=server")
    spec["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert kube.create(pod, "--dry-run=server")["metadata"]["name"] == "trial"


@pytest.mark.parametrize("size", [1, 2])
def test_an_image_with_nothing_but_sh_works(launch, size):
    job = launch(
        f"echo /bin/*; echo '[1, 2]' > {RESULT}", num_nodes=size, image_id="sandbox.invalid/sh-only:1"
    )
    assert job.wait().result == [1, 2]
    assert job.log(size - 1) == ["/bin/sh"]


def test_a_single_node_job_has_one_container_and_no_service(launch, kube):
    job = launch("pwd; ls /var/run/secrets 2>/dev/null || true")
    job.wait()
    spec = job.pod(0)["spec"]
    assert ([c["name"] for c in spec["containers"]], spec.get("initContainers")) == (
        ["konduktor-container"],
        None,
    )
    assert job.log(0) == ["/"]
    assert f"{job.name}-barrier" not in kube.names("services")


def test_user_code_gets_the_variables_of_konduktor_skypilot_and_torchrun(launch, kube):
    dump = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    job = launch(
        dump, setup=f"{dump}; export FROM_SETUP=1", num_nodes=2, image_id="python:3.12-slim",
        accelerators="h100:4", cpus="100m+", memory="256Mi", envs={"MASTER_PORT": 1234, "VERSION": "1.10"},
    )  # fmt: skip
    summary = job.wait()
    in_setup, in_run = map(json.loads, job.log(1))
    first, second = (job.pod(rank)["status"]["podIP"] for rank in range(2))
    expected = {
        **dict.fromkeys(("RANK", "SKYPILOT_NODE_RANK", "PET_NODE_RANK"), "1"),
        **dict.fromkeys(("NUM_NODES", "SKYPILOT_NUM_NODES", "PET_NNODES"), "2"),
        **dict.fromkeys(("NUM_GPUS_PER_NODE", "SKYPILOT_NUM_GPUS_PER_NODE", "PET_NPROC_PER_NODE"), "4"),
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), first),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), "1234"),
        **dict.fromkeys(("KONDUKTOR_JOB_NAME", "PLUTO_RUN_ID", "SKYPILOT_TASK_ID"), job.name),
        "LOCAL_ADDR": second,
        "KONDUKTOR_NAMESPACE": kube.namespace,
        "KONDUKTOR_NODENAME": "sandbox",
        "KONDUKTOR_ACCELERATOR_TYPE": "H100",
        "RESTART_ATTEMPT": "0",
        "VERSION": "1.10",
    }
    assert {name: in_run.get(name) for name in expected} == expected
    assert "FROM_SETUP" not in in_run
    assert in_setup["SKYPILOT_SETUP_NODE_RANK"] == "1"
    assert in_setup["SKYPILOT_SETUP_NODE_IPS"].split("\n") == [
        f"{job.name}-workers-0-{i}.{job.name}" for i in (0, 1)
    ]
    assert summary.gpu_seconds == 8 * summary.run_seconds > 0


def test_a_task_can_override_rank_and_master_addr_without_breaking_the_barrier(launch):
    job = launch(
        "echo $RANK $MASTER_ADDR $PET_MASTER_ADDR", num_nodes=2, envs={"RANK": 9, "MASTER_ADDR": "mine"}
    )
    job.wait()
    assert job.log(0) == job.log(1) == ["9 mine mine"]


def test_run_gets_bash_memory_backed_shm_its_limits_and_its_signals(launch):
    run = "echo ${BASH_VERSION:+bash}; stat -fc %T /dev/shm; ulimit -c; [ $(ulimit -Sn) = $(ulimit -Hn) ] && "
    job = launch(
        run + "python -c 'import signal; print(signal.getsignal(2).__name__)'", image_id="python:3.12-slim"
    )
    job.wait()
    assert job.log(0) == ["bash", "tmpfs", "0", "default_int_handler"]


def test_the_workdir_arrives_with_modes_links_empty_folders_and_odd_names(launch, tmp_path):
    odd = "é $x 'q' " + "n" * 120
    (tmp_path / "empty").mkdir()
    (tmp_path / odd).write_text("odd\n")
    (tmp_path / "link").symlink_to(odd)
    (tmp_path / "random").write_bytes(os.urandom(990_000))
    (tmp_path / "go.sh").write_text("#!/bin/sh\npwd; cat link; ls -d empty; wc -c < random\n")
    (tmp_path / "go.sh").chmod(0o755)
    job = launch("./go.sh", workdir=str(tmp_path))
    job.wait()
    assert job.log(0) == ["/konduktor/workdir", "odd", "empty", "990000"]


def write_result(launch, text, **keys):
    return launch(f'printf "no line feed"; printf %s "$TEXT" > {RESULT}', envs={"TEXT": text}, **keys)


def test_the_largest_result_arrives_whole(launch, hook):
    size = 48 * 1024
    result = {"text": "é\\\n" + "x" * (size - 21)}
    text = json.dumps(result, ensure_ascii=False, indent=1)
    assert len(text.encode()) == size
    job = write_result(launch, text)
    assert job.wait().result == result
    assert hook.logs(job.name) == ["no line feed"]


def test_a_result_that_cannot_be_used_is_an_error_with_its_cause(launch):
    assert "is not valid JSON" in str(write_result(launch, '{"a": ').failure(ResultError))


def test_only_rank_0s_result_counts(launch):
    assert launch(f'[ "$RANK" = 0 ] || echo 1 > {RESULT}', num_nodes=2).wait().result is None
