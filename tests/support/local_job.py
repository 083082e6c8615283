"""Runs a job's real scripts as local processes, with the sandbox's S3 and a trainer that the test steers.

Each rank is process 1 of its own PID namespace, as in a container, and is in the network of the sandbox's
node. An attempt starts in a fraction of the time that pods take, and a node's death is one SIGKILL.
"""

import itertools
import os
import re
import shlex
import signal
import subprocess

import psutil

from airflow_provider_konduktor import render
from sandbox import busybox, conda
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from sandbox.workers import first_node_pid
from tests.support.jobs import pod_of, task

# The trainer runs each line that it is sent, in the checkpoint folder.
TRAINER = """
cd "$KONDUKTOR_CHECKPOINT_DIR"; exec 9<> "$OWN/commands"; : > "$OWN/running"
while :; do read -r line <&9 && eval "$line"; done
"""
SAVED = "konduktor: saved a checkpoint"
SCRIPT_ERROR = re.compile(r"^awk: |/job/(?!run)\w+\.sh: line", re.M)
PORTS = itertools.count(21000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]))


class Rank:
    def __init__(self, home, env):
        self.home, self.folder, self._calls = home, home / "checkpoint", itertools.count()
        os.mkfifo(home / "commands")
        isolate = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with (home / "log").open("w") as log:
            command = [*in_sandbox_network(), *isolate, "/bin/sh", home / "job/entrypoint.sh"]
            self.process = subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.home / "log").read_text(errors="replace")

    def wait_until(self, condition, what):
        def check():
            has_ended, value = self.process.poll() is not None, condition()
            assert value or not has_ended, f"The rank exited before {what}."
            assert not SCRIPT_ERROR.search(self.log)
            return value

        return wait_until(check, what, every=0.02)

    def wait_for(self, text, count=1):
        self.wait_until(lambda: self.log.count(text) >= count, repr(text))

    def send(self, script):
        (self.home / "commands").write_text(f"{script}\n")

    def do(self, script):
        """Have the trainer run one line of shell, and wait until it has."""
        done = self.home / f"done-{next(self._calls)}"
        self.send(f"{script}; : > {shlex.quote(str(done))}")
        self.wait_until(done.exists, script)

    def signal(self, number):
        if self.process.poll() is None:
            for entrypoint in psutil.Process(self.process.pid).children():
                entrypoint.send_signal(number)

    def wait(self):
        return self.process.wait(120)

    def files(self):
        found = (path for path in self.folder.rglob("*") if path.is_file() and not path.is_symlink())
        return {str(path.relative_to(self.folder)): path.read_text().strip() for path in found}


class LocalJob:
    """One piece of work. `start` begins an attempt, and the methods that end one return the exit codes."""

    def __init__(self, folder, s3, size=1, period=3600, shared=False, **job_config):
        self.folder, self.s3, self.size, self.shared = folder, s3, size, shared
        self.config = {"checkpoint_seconds": period, "grace_seconds": 60} | job_config
        self.ranks, self.attempt, self.sequence, self.logs = [], -1, 0, []
        (folder / "tools").mkdir(parents=True)
        subprocess.run([busybox.program(), "--install", "-s", folder / "tools"], check=True)

    def __getitem__(self, rank):
        return self.ranks[rank]

    def start(self, wait=True, **variables):
        self.attempt += 1
        keys = {"volumes": {"/konduktor/checkpoint": "claim"}} if self.shared else {}
        config = {"jobs": {"bucket": self.s3.url}}
        spec = task(TRAINER, name="j", num_nodes=self.size, job_config=self.config, config=config, **keys)
        objects = render(spec)
        scripts = self.folder / f"scripts-{self.attempt}"
        scripts.mkdir()
        for name, text in objects[0]["stringData"].items():
            (scripts / name).write_text(text)
        self.env = {
            each["name"]: each.get("value", "") for each in pod_of(objects[-1])["containers"][0]["env"]
        }
        self.env |= self._variables() | variables
        self.ranks = [self._start_rank(rank, scripts) for rank in range(self.size)]
        self.logs += self.ranks
        for rank in self.ranks if wait else ():
            rank.wait_until((rank.home / "running").exists, "run to start")
        return self

    def _variables(self):
        return {
            "PATH": "/usr/bin:/bin",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RCLONE_CONFIG_S3_PROVIDER": "Other",
            "RCLONE_CONFIG_S3_ENV_AUTH": "false",
            "RCLONE_CONFIG_S3_ENDPOINT": self.s3.connection["extra"]["pod_endpoint_url"],
            "RCLONE_CONFIG_S3_ACCESS_KEY_ID": "writer",
            "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY": self.s3.connection["password"],
            "_KONDUKTOR_ADDRESS": "127.0.0.1",
            "_KONDUKTOR_BARRIER_HOST": "127.0.0.1",
            "_KONDUKTOR_BARRIER_PORT": str(next(PORTS)),
            "_KONDUKTOR_ATTEMPT": str(self.attempt),
            "_KONDUKTOR_SEQUENCE": str(self.sequence),
        }

    def _start_rank(self, rank, scripts):
        home = self.folder / f"attempt-{self.attempt}-rank-{rank}"
        for name in ("state/rclone", "output", "checkpoint"):
            (home / name).mkdir(parents=True)
        if self.shared:
            (self.folder / "claim").mkdir(exist_ok=True)
            (home / "checkpoint").rmdir()
            (home / "checkpoint").symlink_to(self.folder / "claim")
        (home / "job").symlink_to(scripts)
        (home / "state/tools").symlink_to(self.folder / "tools")
        (home / "state/rclone/rclone").symlink_to(rclone())
        own = {
            "OWN": home,
            "HOME": home,
            "RANK": rank,
            "KONDUKTOR_CHECKPOINT_DIR": home / "checkpoint",
            "KONDUKTOR_OUTPUT_DIR": home / "output",
            "_KONDUKTOR_RANK": rank,
            "_KONDUKTOR_POD": os.urandom(4).hex(),
            "_KONDUKTOR_REPORT": home / "report",
        }
        return Rank(home, self.env | {name: str(value) for name, value in own.items()})

    def do(self, script):
        for rank in self.ranks:
            rank.do(script)

    def save(self, script):
        """Have every rank run the script, and wait until a periodic save has all that they wrote."""
        self.do(script)
        self.wait_until_saved()

    def wait_until_saved(self):
        def is_saved():
            head = (self[0].home / "state/checkpoint/head").read_text(errors="replace")
            files = (path for rank in self.ranks for path in rank.folder.rglob("*") if path.is_file())
            changed = (path.stat().st_ctime_ns for path in files if path.stat().st_ctime > self._started_at)
            return all(f"|{time // 10**9}.{time % 10**9:09}|" in head for time in changed)

        self[0].wait_until(is_saved, "a save")

    @property
    def _started_at(self):
        return max((rank.home / "running").stat().st_ctime for rank in self.ranks) - 1e-3

    def evict(self, rank=0):
        self[rank].signal(signal.SIGTERM)
        return self._end_after(rank)

    def crash(self, rank=0, code=1):
        self[rank].send(f"exit {code}")
        return self._end_after(rank)

    def succeed(self):
        for rank in self.ranks:
            rank.send("exit 0")
        return [rank.wait() for rank in self.ranks]

    def kill(self):
        """End every rank as the loss of power does."""
        for rank in self.ranks:
            rank.signal(signal.SIGKILL)
            rank.wait()

    def _end_after(self, first):
        """Wait for one rank to exit, and then stop the others, as Kubernetes does."""
        self[first].wait()
        for rank in self.ranks:
            rank.signal(signal.SIGTERM)
        return [rank.wait() for rank in self.ranks]

    def stored(self, folder=""):
        """Return the names of the objects in a folder of the checkpoints."""
        prefix = self.env["_KONDUKTOR_CHECKPOINTS"].removeprefix(f"{self.s3.url}/")
        return self.s3.names(f"{prefix}/konduktor/{folder}".rstrip("/"))

    def published(self):
        return self.s3.texts(f"{self.env['_KONDUKTOR_OUTPUTS']}.checkpoint")

    def close(self):
        for rank in self.logs:
            rank.signal(signal.SIGKILL)
            rank.wait()
            print(f"--- {rank.home.name}\n{rank.log}")


def in_sandbox_network():
    return ["nsenter", f"--target={first_node_pid(Layout())}", "--net"]


def rclone():
    return conda.programs("rclone", "rclone==1.73.3") / "bin/rclone"
