"""Starts a job in each of the three ways, and gives one view of its log and its end."""

import json
import threading

from airflow_provider_konduktor import KonduktorError
from sandbox.waiting import wait_until
from tests.support import jobs
from tests.support.training import Launch

# Rank 0 returns what it was told of its resources, and the checkpoint that it found.
REPORT = r"""
    [ $RANK != 0 ] || echo "{\"entry\": $KONDUKTOR_RESOURCES_ENTRY, \"resources\": $KONDUKTOR_RESOURCES,
        \"gpu\": \"${KONDUKTOR_ACCELERATOR_TYPE:-}\", \"gpus\": $SKYPILOT_NUM_GPUS_PER_NODE,
        \"node\": \"$KONDUKTOR_NODENAME\", \"step\": ${step:-0}}" > $KONDUKTOR_OUTPUT_DIR/result.json
"""
# The first run saves a checkpoint when it gets SIGTERM, and a run that finds one finishes.
SAVES_AT_SIGTERM = f"""
    if step=$(cat $KONDUKTOR_CHECKPOINT_DIR/step 2>/dev/null); then {REPORT} exit 0; fi
    trap 'echo 7 > $KONDUKTOR_CHECKPOINT_DIR/step; exit 143' TERM
    echo training
    sleep 9999 & wait
"""
# This needs about 150 MiB.
USES_MEMORY = "dd if=/dev/zero of=/dev/null bs=150M count=1"
# By default, a GPU job would request more than the nodes have.
SMALL = {"cpus": "10m+", "memory": "0.1+"}


def task(run, **keys):
    """Return a task that the nodes have room for. The tests' queues have no quota of memory."""
    is_queued = "queue-name" in str(keys)
    return jobs.task(run, **({} if is_queued else SMALL) | keys)


class Way:
    """`end` returns the job's summary, or else the text of its error."""

    def lines(self, part):
        return [line for line in self.log if part in line]

    def wait_for(self, part, count=1):
        def found():
            has_ended, lines = self.has_ended, self.lines(part)[count - 1 :]
            assert lines or not has_ended, "\n".join(self.log)
            return lines

        try:
            return wait_until(found, repr(part), 180, every=0.3)[0]
        except Exception as error:
            error.add_note("\n".join(self.log))
            raise

    def summary(self):
        found = self.end()
        assert isinstance(found, dict), "\n".join([found, *self.log])
        return found

    def error(self):
        found = self.end()
        assert isinstance(found, str), found
        return found


class OnWorker(Way):
    def __init__(self, world, spec, **arguments):
        self.task = Launch("proxied", spec, namespace=world.home.namespace, **arguments).begin()
        self.log = self.task.log

    @property
    def has_ended(self):
        return self.task.future.done()

    def end(self):
        try:
            return self.task.result()
        except KonduktorError as error:
            return str(error)


class Deferred(Way):
    def __init__(self, world, spec, dag_id="entries_deferred"):
        others = {key: value for key, value in spec.items() if key != "run"}
        self.task = world.airflow.start(dag_id, world.home, run=spec["run"], others=others).task()

    @property
    def log(self):
        return self.task.log()

    @property
    def has_ended(self):
        return self.task.record()["state"] in ("success", "failed")

    def end(self):
        wait_until(lambda: self.has_ended, "the task to end", 240, every=0.5)
        return self.task.xcoms() if self.task.record()["state"] == "success" else self.task.error()


class FromCommandLine(Way):
    def __init__(self, world, spec):
        world.cli.write("task.yaml", json.dumps(spec, indent=1))
        self.process = world.cli.start("launch", "task.yaml", "--output", "json", *world.flags)
        self.log = []
        self._reader = threading.Thread(
            target=lambda: self.log.extend(map(str.rstrip, self.process.stderr)), daemon=True
        )
        self._reader.start()

    @property
    def has_ended(self):
        return not self._reader.is_alive()

    def end(self):
        with self.process:
            self._reader.join(240)
            if not self.has_ended:
                self.process.kill()
            out = self.process.stdout.read()
        return "\n".join(self.log) if self.process.returncode else json.loads(out)


WAYS = {"worker": OnWorker, "deferred": Deferred, "command line": FromCommandLine}


def created(history):
    """Return the JobSets that a watch saw being created."""
    return [event["object"] for event in history if event["type"] == "ADDED"]


def wait_until_nothing_is_left(world):
    def left():
        found = (
            name for kube in (world.home, world.west) for name in kube.names("jobsets,pods,secrets,services")
        )
        return [name for name in found if not name.startswith("holder-")]

    try:
        wait_until(lambda: not left(), "the job's objects to go", 60)
    except Exception as error:
        error.add_note(str(left()))
        raise


def take_away(world, node="node-1"):
    """Do what Karpenter does at a spot notice: cordon the node, and evict the job's pods."""
    world.home("cordon", node)
    for pod in world.home.get("pods", f"--field-selector=spec.nodeName={node}"):
        world.home.evict(pod["metadata"]["name"])
