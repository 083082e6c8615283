"""Inspects and controls a DAG run and its task instances in a real Airflow."""

import json
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import psutil

from sandbox import SandboxError
from sandbox.waiting import wait_until

ENDED = ("success", "failed", "skipped", "upstream_failed")


class Run:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = run_id

    def task(self, task_id="train", map_index=-1):
        return Task(self, task_id, map_index)

    def mark(self, state):
        self.airflow.api("PATCH", f"/dags/{self.dag_id}/dagRuns/{self.run_id}", {"state": state})

    @contextmanager
    def paused(self):
        """Pause the DAG for the duration of the block, so that none of its tasks is given to a worker."""
        self.airflow.set_paused(self.dag_id, True)
        try:
            yield
        finally:
            self.airflow.set_paused(self.dag_id, False)

    def delete(self):
        self.airflow.api("DELETE", f"/dags/{self.dag_id}/dagRuns/{self.run_id}")

    def wait(self):
        def ended():
            state = self.airflow.api("GET", f"/dags/{self.dag_id}/dagRuns/{self.run_id}")["state"]
            return state if state in ENDED else None

        return wait_until(ended, f"{self.dag_id} to end", 300, every=0.5)


class Task:
    def __init__(self, run, task_id, map_index):
        self.run = run
        self._api = run.airflow.api
        self._task_id = task_id
        self._map_index = map_index
        self._path = f"/dags/{run.dag_id}/dagRuns/{run.run_id}/taskInstances/{task_id}"
        self._own_path = self._path + (f"/{map_index}" if map_index >= 0 else "")

    def record(self):
        return self._api("GET", self._own_path)

    def wait_for(self, *states, attempt=1, seconds=300, every=0.5):
        def reached():
            record = self.record()
            if record["try_number"] < attempt:
                return None
            assert record["state"] in states or record["state"] not in ENDED, "\n".join(self.log(attempt))
            return record["state"] if record["state"] in states else None

        return wait_until(reached, f"{self._task_id} to be {states}", seconds, every=every)

    def wait(self, attempt=1, seconds=300, every=0.5):
        return self.wait_for(*ENDED, attempt=attempt, seconds=seconds, every=every)

    def xcoms(self):
        entries = self._api("GET", f"{self._path}/xcomEntries", map_index=self._map_index)["xcom_entries"]
        # Values are read as stored. With deserialize=true, the API would parse digits into a number.
        options = {"map_index": self._map_index}
        return {
            entry["key"]: self._api("GET", f"{self._path}/xcomEntries/{entry['key']}", **options)["value"]
            for entry in entries
            if not entry["key"].startswith("_link_")
        }

    def outlet_events(self):
        """Return the `extra` of each asset event that the task has emitted."""
        source = {"source_dag_id": self.run.dag_id, "source_run_id": self.run.run_id}
        events = self._api("GET", "/assets/events", **source, source_task_id=self._task_id)["asset_events"]
        return [event["extra"] for event in events]

    def links(self):
        return self._api("GET", f"{self._path}/links", map_index=self._map_index)["extra_links"]

    def entries(self, attempt=1, source="*"):
        """Return the time and the text of each message in a try's log.

        `source` selects the worker's file (""), the triggerers' files (".trigger.*") or both. When a record
        holds a burst of lines, each line counts as a message.
        """
        lines = [line for file in self.files(attempt, source) for line in file.read_bytes().splitlines(True)]
        return [
            (_time(entry), message)
            for entry in sorted((json.loads(line) for line in lines if line.endswith(b"\n")), key=_time)
            for message in (
                *(entry["event"].split("\n") if entry["event"].startswith("[rank ") else [entry["event"]]),
                *(f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail", ())),
            )
        ]

    def log(self, attempt=1, source="*"):
        return [message for _, message in self.entries(attempt, source)]

    def files(self, attempt=1, source="*"):
        run, index = self.run, f"map_index={self._map_index}" if self._map_index >= 0 else ""
        within = Path(f"dag_id={run.dag_id}", f"run_id={run.run_id}", f"task_id={self._task_id}", index)
        folders = (logs / within for logs in run.airflow.home.glob("*logs"))
        return [file for folder in folders for file in folder.glob(f"attempt={attempt}.log{source}")]

    def output(self, attempt=1, source="*"):
        return [line for line in self.log(attempt, source) if line.startswith("[rank ")]

    def triggerer(self, other_than=None):
        """Wait until a triggerer runs the task's trigger, and return that triggerer."""
        airflow = self.run.airflow
        others = [each for each in airflow.triggerers if each is not other_than]

        def holder():
            job_id = (self.record()["triggerer_job"] or {}).get("id")
            return next((each for each in others if airflow.runs_job(each, job_id)), None)

        return wait_until(holder, "a triggerer to take the task", 300, every=0.5)

    def mark(self, state):
        self._api("PATCH", self._own_path, {"new_state": state})

    def answer(self, option):
        """Wait until this task asks for approval, and choose the option."""
        self.wait_for("awaiting_input", "deferred")
        # Airflow 3.3 fails a task that resumes before the scheduler has heard that its worker exited.
        heard = f"Finished: dag_id={self.run.dag_id}, task_id={self._task_id}, run_id={self.run.run_id},"
        output = self.run.airflow.scheduler.output
        wait_until(lambda: heard in output.read_text(errors="replace"), "the worker's exit", 300, every=0.5)
        body = {"chosen_options": [option], "params_input": {}}
        self._api("PATCH", f"{self._path}/{self._map_index}/hitlDetails", body)

    def wait_for_line(self, start, attempt=1):
        def found():
            return next((line for line in self.log(attempt) if line.startswith(start)), None)

        try:
            return wait_until(found, f"{start!r} in the task's log", 240, every=0.5)
        except SandboxError as error:
            error.add_note("\n".join(line[:300] for line in self.log(attempt)[-40:]))
            raise

    def wait_for_a_trigger_to_start(self):
        """Wait until a trigger runs. Before that, ending the task does not stop its job or rollout."""
        self.wait_for_line(f"trigger {self.run.dag_id}/")

    def wait_for_a_trigger_to_end(self):
        """Wait until Airflow logs that a trigger of this run has completed.

        It logs that in the task's log or, if it has closed that log by then, in the triggerer's own.
        """

        def has_logged_it():
            outputs = (each.output.read_text(errors="replace") for each in self.run.airflow.triggerers)
            own = [line for output in outputs for line in output.splitlines() if self.run.run_id in line]
            return any("trigger completed" in line for line in (*own, *self.log()))

        wait_until(has_logged_it, "a trigger to end", 240, every=0.5)

    def error(self, attempt=1):
        self.wait_for_line("Task failed with exception", attempt)
        log = self.log(attempt, source="")
        return log[log.index("Task failed with exception") + 1]

    def clear(self):
        # Airflow never runs a task that is cleared just as the scheduler ends its run.
        if self.record()["state"] in ENDED:
            self.run.wait()
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.run.run_id,
            "task_ids": [self._task_id],
        }
        self._api("POST", f"/dags/{self.run.dag_id}/clearTaskInstances", body)

    def worker(self):
        [process] = self.run.airflow.workers(self.record()["id"])
        return process

    def kill_worker(self):
        self.worker().kill()

    @contextmanager
    def killed_after(self, kube, method):
        """Kill the worker during the request that follows its next successful write with `method`."""
        proxy, worker = self.run.airflow.proxy, self.worker()
        before = len(proxy.succeeded)

        def is_next(request):
            writes = (path for each, path in proxy.succeeded[before:] if each == method)
            return kube.namespace in request.path and any(kube.namespace in path for path in writes)

        proxy.hold = lambda request: "before" if is_next(request) else None
        yield
        wait_until(lambda: proxy.held, f"a request after the {method}")
        with suppress(psutil.NoSuchProcess):  # Airflow kills it too, 5 s after SIGTERM.
            worker.kill()


def _time(entry):
    return datetime.fromisoformat(entry["timestamp"]).timestamp()
