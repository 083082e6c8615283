"""This module tells from a task's scripts which parts of SkyPilot's machines they rely on."""

import functools
import re

from airflow_provider_konduktor._core.shell.parser import TooManyCommands, parse
from airflow_provider_konduktor._core.shell.programs import base_name, invocations
from airflow_provider_konduktor._core.shell.tree import commands_in
from airflow_provider_konduktor._core.spec.task import Task

RAY_TEMPLATE = "sky_templates/ray/start_cluster"
# These launchers log in to the other nodes. A path such as deepspeed/config.json is not one.
SSH_LAUNCHER = re.compile(
    r"(?:^|[\s;&|(/\"'])(?:mpirun|mpiexec|horovodrun|pdsh|deepspeed|colossalai run)(?=[\s\"'])", re.M
)


def names_workdir(task: Task) -> bool:
    texts = (task.setup, task.run, *task.envs.values())
    return any(f"/{name}_workdir" in text for text in texts for name in ("sky", "konduktor"))


def uses_ray_template(task: Task) -> bool:
    return RAY_TEMPLATE in task.setup + task.run


def uses_ssh(task: Task) -> bool:
    """Return whether `run` may log in to the job's other ranks."""
    if task.gang_size == 1:
        return False
    logs_in = re.search(r"\b(ssh|scp|rsync)\s", task.run) and re.search(r"NODE_(HOST_)?IPS", task.run)
    return bool(logs_in) or runs_ssh_launcher(task.run)


def runs_ssh_launcher(script: str) -> bool:
    """Return whether a shell script names such a launcher, other than as a package to install."""
    return bool(SSH_LAUNCHER.search(re.sub(r"\binstall\b(\\\n|[^\n;&|])*", "", script)))


def starts_sshd_on(task: Task, port: int) -> bool:
    text = f"{task.setup}\n{task.run}"
    return "sshd" in text and any(str(port) in each for each in (text, *task.envs.values()))


def processes_per_node(task: Task) -> int:
    """Return how many trainer processes will share a pod's CPUs, or 0 if only their launcher knows.

    Ray and torchrun limit the threads of each process themselves, but only if OMP_NUM_THREADS is unset.
    """
    counts = re.findall(r"--nproc[_-]per[_-]node[= ]+(\d{1,4}\b)?", task.run)
    gpus = task.resources.accelerators
    uses_ray = re.search(r"(?<![a-z])ray(?![a-z])", f"{task.setup}\n{task.run}\n{task.resources.image_id}")
    if uses_ray or ("" in counts and not gpus):
        return 0
    return max(1, *(int(each) for each in counts if each), gpus.count if gpus else 1)


# A task is loaded once for each entry of its resources.
@functools.lru_cache(2)
def commands_of(script: str) -> list[list[str]]:
    """Return the words of each command in a script, without its wrappers, such as sudo, and its folder."""
    try:
        commands = commands_in(parse(script).block)
    except TooManyCommands:  # Rendering the job reports that.
        return []
    return [[base_name(words[0]), *words[1:]] for each in commands for words in invocations(each)]
