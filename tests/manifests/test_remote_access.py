import os
import re
import subprocess
from base64 import b64decode
from itertools import product

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key, load_ssh_public_key

from airflow_provider_konduktor import render
from sandbox import images
from sandbox.layout import PROJECT
from tests.support.jobs import HOLD, pod_config, task

SSH = {"ssh": {"enable": True}}


def with_ssh(**spec):
    return {"image_id": images.OPENSSH, "config": SSH | pod_config(**spec)["config"]}


@pytest.mark.slow
@pytest.mark.parametrize("user", [0, 4321])
def test_rank_0_runs_commands_and_mpi_on_a_rank_whose_own_run_has_ended(launch, tmp_path, user):
    run = """
        [ $RANK = 0 ] || exit 0
        set -eo pipefail
        ssh rank-1 'echo "$RANK $(id -u) $PWD $ODD $MASTER_ADDR"'
        ssh $KONDUKTOR_JOB_NAME-workers-0-1 'exit 7' || echo $?
        echo sent > file; scp -q file rank-1:/tmp/file; ssh rank-1 cat /tmp/file
        [ $(ssh rank-1 umask) = $(umask) ]
        cat $KONDUKTOR_HOSTFILE
        # Open MPI complains if it passes stdin to a job that has ended, or if its child calls setpgid first.
        mpirun --allow-run-as-root --bind-to none --stdin none -n 2 sh -c "$ON_EACH" 2>&1 |
            grep -v 'Warning: setpgid' | sort
    """
    # Open MPI's daemon can miss a short process's end if it forks on its 16 threads, so each rank counts
    # the daemon's threads.
    on_each = '[ $(ls /proc/$PPID/task | wc -l) -lt 16 ] && echo "mpi $OMPI_COMM_WORLD_RANK on $RANK"'
    security = {"runAsUser": user}
    job = launch(
        run,
        num_nodes=2,
        workdir=str(tmp_path),
        envs={"ODD": 'it\'s "$x"', "ON_EACH": on_each},
        **with_ssh(securityContext=security),
    )
    first, second = (job.pod(rank)["status"]["podIP"] for rank in range(2))
    job.wait()
    assert job.log(0) == [
        f'1 {user} /konduktor/workdir it\'s "$x" {first}',
        *("7", "sent", f"{first} slots=1", f"{second} slots=1", "mpi 0 on 0", "mpi 1 on 1"),
    ]


@pytest.mark.slow
def test_a_user_logs_in_with_the_documented_commands_and_only_with_the_key(launch, kube, tmp_path):
    job = launch(f"echo ready; {HOLD}", envs={"MINE": "yes"}, **with_ssh())
    job.wait_for_line("ready", 0)
    script = re.search(
        r"```sh\n(kubectl get secret.*?)```", (PROJECT / "docs/guides/security.md").read_text(), re.S
    )[1]
    for name, command in (
        ("kubectl", [*kube._kubectl, f"--namespace={kube.namespace}"]),
        ("ssh", images.ssh_client()),
    ):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {" ".join(map(str, command))} "$@"\n')
        (tmp_path / name).chmod(0o755)

    def log_in(script):
        env = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "JOB": job.name,
            "POD": job.pod_name(0),
            "HOME": str(tmp_path),
        }
        return subprocess.run(
            ["sh", "-c", script], input="echo $MINE", cwd=tmp_path, env=env, text=True, capture_output=True
        )

    assert (done := log_in(script)).stdout == "yes\n", done.stderr
    assert (
        "Permission denied (publickey)" in log_in(script.replace("data.ssh-key", "data.ssh-host-key")).stderr
    )


def test_the_key_pairs_still_match_whichever_secret_a_repair_recreates():
    def secrets():
        return [each for each in render(task("true", config=SSH)) if each["kind"] == "Secret"]

    for mixed in product(*zip(secrets(), secrets(), strict=True)):
        files = {key: b64decode(text) for each in mixed for key, text in each.get("data", {}).items()}
        files |= {key: text.encode() for each in mixed for key, text in each.get("stringData", {}).items()}
        for name in ("ssh-key", "ssh-host-key"):
            private = load_ssh_private_key(files[name], None)
            assert private.public_key() == load_ssh_public_key(files[f"{name}.pub"])


def test_an_image_without_sshd_fails_with_a_clear_message(launch):
    failure = launch("echo ran", config=SSH).failure()
    assert "while starting SSH" in failure.summary
    assert failure.last_lines[0].startswith(
        "konduktor: ssh.enable needs sshd and ssh, and this image lacks them."
    )


def test_tailscale_gets_its_settings_and_ends_with_the_job(launch, kube):
    kube("create", "secret", "generic", "tailnet", "--from-literal=TS_AUTHKEY=tskey-auth-1")
    job = launch(f'echo "[$TS_AUTHKEY]"; {HOLD}', config={"tailscale": {"secret_name": "tailnet"}})
    job.wait_for_line("[]", 0)
    job.release(0)
    job.wait()
    assert sorted(kube("logs", job.pod_name(0), "--container=konduktor-tailscale").split()) == [
        "KUBERNETES_SERVICE_HOST=",
        "TS_AUTHKEY=tskey-auth-1",
        f"TS_HOSTNAME={job.name}-0",
        "TS_KUBE_SECRET=",
        "TS_SOCKET=/tmp/tailscaled.sock",
        "TS_USERSPACE=true",
    ]
