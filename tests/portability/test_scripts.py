"""Tests that a script which was written for SkyPilot's machines finds what it expects in a pod."""

import pytest

from airflow_provider_konduktor import render
from sandbox import images
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, pod_config, pod_of, task

WAITS = "konduktor: run has ended and left httpd running, so this rank waits until rank 0 ends"


@pytest.mark.parametrize("shares_processes", [False, True])
def test_a_rank_with_a_daemon_stays_until_rank_0_ends_and_one_without_does_not(launch, shares_processes):
    run = f"""
        case $RANK in
            0) {HOLD}; wget -qO- "http://$(echo "$SKYPILOT_NODE_IPS" | sed -n 2p):7001/" ;;
            1) mkdir /tmp/www; echo alive > /tmp/www/index.html; httpd -p 7001 -h /tmp/www ;;
        esac
    """
    job = launch(run, num_nodes=3, **pod_config(shareProcessNamespace=shares_processes))
    job.wait_for_line(WAITS, 1)
    wait_until(lambda: job.pod(2)["status"]["phase"] == "Succeeded", "rank 2 to end")
    job.release(0)
    job.wait()
    assert job.log(0) == ["alive"]


def test_a_server_whose_script_starts_it_in_the_background_keeps_serving(site):
    site.deploy("one", run='mkdir /tmp/www; echo "$VERSION" > /tmp/www/index.html; httpd -p 8000 -h /tmp/www')
    site.wait_for_answer("one")
    assert site.pods()[0]["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.parametrize("user", [0, 1000660000])
def test_the_workdirs_other_names_lead_to_it_under_any_user(launch, tmp_path, user):
    (tmp_path / "a.txt").write_text("a\n")
    job = launch(
        "cat ~/sky_workdir/a.txt ~/konduktor_workdir/b.txt ~/.config/c.txt; echo $USER",
        workdir=str(tmp_path),
        file_mounts=dict.fromkeys(("~/sky_workdir/b.txt", "~/.config/c.txt"), str(tmp_path / "a.txt")),
        **pod_config(securityContext={"runAsUser": user}),
    )
    job.wait()
    assert job.log(0) == ["a", "a", "a", f"user{user}" if user else "root"]


def test_a_script_that_names_the_workdir_starts_in_it_even_with_no_files(launch):
    job = launch("cd ~/sky_workdir/cloned && echo found", setup="mkdir cloned")
    job.wait()
    assert job.log(0) == ["found"]


def test_a_home_that_the_task_names_is_kept_although_it_does_not_exist_yet(launch):
    job = launch("mkdir ~ && cd && pwd", envs={"HOME": "/tmp/alice"})
    job.wait()
    assert job.log(0) == ["/tmp/alice"]


def test_a_home_that_cannot_be_written_is_replaced_by_one_with_its_files(launch, kube):
    kube("create", "configmap", "home", "--from-literal=.bashrc=export A=kept", "--from-literal=note=read")
    mount = {"volumeMounts": [{"name": "home", "mountPath": "/home/app"}]}
    config = pod_config(containers=[mount], volumes=[{"name": "home", "configMap": {"name": "home"}}])
    job = launch(
        "echo $A $B $(cat ~/note); mkdir ~/.cache",
        setup="echo '; export B=added' >> ~/.bashrc",
        image_id="python:3.12-slim",
        envs={"HOME": "/home/app"},
        **config,
    )
    job.wait()
    assert job.log(0) == ["kept added read"]


def test_root_has_sudo_in_an_image_that_lacks_it(launch):
    run = """
        sudo -E A=1 sh -c 'echo $A $B'
        echo 'echo piped' | sudo -E bash -
        echo 'sudo -n -u root -- echo child' > /tmp/child.sh; sh /tmp/child.sh
        sudo false || echo "failed with $?"
        sudo -u nobody true || true
    """
    job = launch(run, image_id="python:3.12-slim", envs={"B": "2"})
    job.wait()
    assert job.log(0) == [
        *("1 2", "piped", "child", "failed with 1"),
        "sudo: this image has neither sudo nor runuser, so it cannot run a command as nobody",
    ]


@pytest.mark.parametrize(
    ("keys", "run", "expected"),
    [
        ({"cpus": "0.05+"}, "", "1 1"),
        ({"limit": 6}, "", "6 6"),
        ({"limit": 6}, ": --nproc_per_node=3", "2 6"),
        ({"limit": 6}, ": --nproc_per_node=$N", "6"),
        ({"limit": 6}, ": ray start --head", "6"),
        ({"limit": 6}, ": --array x", "6 6"),
        ({"limit": 6, "envs": {"OMP_NUM_THREADS": 4}}, "", "4 6"),
        ({}, "", ""),
    ],
)
def test_thread_counts_follow_the_pods_cpus(launch, keys, run, expected):
    keys = dict(keys)
    if limit := keys.pop("limit", None):
        keys |= pod_config(containers=[{"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": limit}}}])
    job = launch(f"{run}\necho $OMP_NUM_THREADS $PYTHON_CPU_COUNT", **keys)
    job.wait()
    assert job.log(0) == [expected]


@pytest.mark.parametrize(
    ("code", "envs", "expected"),
    [
        ("import ray", {}, "unset"),
        ("import numpy as np, os, ray", {}, "unset"),
        ("import os, array", {}, "1"),
        ("from ray.train import torch", {}, "unset"),
        ("import raylib  # from ray tracing", {}, "1"),
        ("import ray", {"OMP_NUM_THREADS": 1}, "1"),
    ],
)
def test_threads_are_left_to_ray_if_code_that_setup_fetched_imports_it(launch, code, envs, expected):
    setup = 'mkdir repo; echo "$CODE" > repo/train.py'
    job = launch("echo ${OMP_NUM_THREADS-unset}", setup=setup, cpus="0.05+", envs={"CODE": code} | envs)
    job.wait()
    assert job.log(0) == [expected]


def test_each_item_of_a_work_queue_is_one_of_skypilots_jobs(launch):
    job = launch("echo $SKYPILOT_JOB_RANK/$SKYPILOT_NUM_JOBS", job_config={"completions": 2})
    job.wait()
    assert [job.log(0), job.log(1)] == [["0/2"], ["1/2"]]


def test_torchruns_port_follows_master_port_even_under_kubectl_exec(launch):
    job = launch(HOLD, envs={"MASTER_PORT": 1234})
    assert job.shell(0, "echo $PET_MASTER_PORT") == "1234\n"


MPI = """
    [ "$SKYPILOT_NODE_RANK" = 0 ] || exit 0
    hosts=$(echo "$SKYPILOT_NODE_IPS" | sed 's/$/:1/' | paste -sd,)
    mpirun --allow-run-as-root --bind-to none --stdin none --mca plm_rsh_args "-p 22" -H "$hosts" -np 2 \\
        sh -c 'echo "on $RANK as $(id -u) with $FROM_BASHRC"' | grep '^on' | sort
"""


@pytest.mark.slow
@pytest.mark.parametrize("user", [0, 1000660000])
def test_mpirun_reaches_the_other_rank_with_no_setting_under_any_user(launch, user):
    setup = "echo 'export FROM_BASHRC=it' >> ~/.bashrc"
    config = pod_config(securityContext={"runAsUser": user})
    job = launch(MPI, setup=setup, num_nodes=2, image_id=images.OPENSSH, **config)
    job.wait()
    assert job.log(0)[-2:] == [f"on {rank} as {user} with it" for rank in range(2)]


@pytest.mark.slow
def test_a_job_whose_own_sshd_has_the_port_keeps_the_images_ssh(launch):
    setup = (
        "nc=/konduktor/state/tools/nc; $nc -ll -p 2222 -e true & until $nc 127.0.0.1 2222 -e true; do :; done"
    )
    job = launch(": mpirun a; command -v ssh", setup=setup, num_nodes=2, image_id=images.OPENSSH)
    job.wait()
    assert not job.log(0)[-1].startswith("/konduktor/")
    assert job.log(0)[-1].endswith("/bin/ssh")


def test_a_launcher_in_an_image_without_sshd_gets_a_warning_and_the_job_goes_on(launch):
    job = launch("echo deepspeed --no_ssh", num_nodes=2)
    job.wait()
    warning, line = job.log(0)
    assert warning.startswith(
        "konduktor: warning: a launcher that starts processes on other nodes needs sshd"
    )
    assert line == "deepspeed --no_ssh"


@pytest.mark.parametrize(
    ("run", "keys", "has_ssh"),
    [
        ("/opt/mpi/bin/mpirun -H a,b ./train", {}, True),
        ('for ip in $SKYPILOT_NODE_IPS; do ssh "$ip" hostname; done', {}, True),
        ("bash launch.sh", {"workdir": "deepspeed -H hosts train.py"}, True),
        ("bash launch.sh", {"workdir": "torchrun train.py"}, False),
        ("bash launch.sh", {"workdir": "pip install torch \\\n deepspeed\ntorchrun train.py"}, False),
        ("torchrun train.py --deepspeed configs/deepspeed/zero3.json", {}, False),
        ("pip install deepspeed \\\n torch; torchrun train.py", {}, False),
        ("/usr/sbin/sshd -p 2222; mpirun -H a,b ./train", {}, False),
        ("mpirun -np 8 ./train", {"num_nodes": 1}, False),
        ("mpirun -np 8 ./train", {"config": {"ssh": {"enable": False}}}, False),
    ],
)
def test_ssh_is_on_only_for_a_job_that_may_need_it(tmp_path, run, keys, has_ssh):
    if "workdir" in keys:
        (tmp_path / "launch.sh").write_text(keys["workdir"])
        keys = {"workdir": str(tmp_path)}
    names = {
        each["name"]
        for each in pod_of(render(task(run, **{"num_nodes": 2} | keys))[-1])["containers"][0]["env"]
    }
    assert ("KONDUKTOR_HOSTFILE" in names) == has_ssh
    # With a default hostfile, an mpirun that is meant for its own node would spread over all.
    assert "OMPI_MCA_orte_default_hostfile" not in names


def test_a_workdir_that_is_mounted_from_a_config_map_arrives(launch, tmp_path):
    version = tmp_path / "..2027_01_01_00_00_00.1"
    (version / "src").mkdir(parents=True)
    for name in ("top.txt", "src/inner.txt"):
        (version / name).write_text(f"{name}\n")
    (tmp_path / "..data").symlink_to(version.name)
    for name in ("top.txt", "src"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    mounts = {"/src": str(tmp_path / "src")}
    job = launch("cat top.txt src/inner.txt /src/inner.txt", workdir=str(tmp_path), file_mounts=mounts)
    job.wait()
    assert job.log(0) == ["top.txt", "src/inner.txt", "src/inner.txt"]
