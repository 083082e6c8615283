"""Run the commands `launch`, `status`, `logs`, `stop`, `start` and `down`."""

import json
import shlex
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.actions import lookup, suspension
from airflow_provider_konduktor._core.jobs.actions import stop as stopping
from airflow_provider_konduktor._core.jobs.logs.download import file_of_rank
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.usage import gpus, summarize
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.manifests.identity import PREFIX
from airflow_provider_konduktor._core.monitor.events import Event, Note, Output
from airflow_provider_konduktor._runtime.admin import log_download
from airflow_provider_konduktor._runtime.connection.lost_result import with_result_from_bucket
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.cli import files
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import SUCCESS, Command, exit_code
from airflow_provider_konduktor.cli.task_flags import task_arguments
from airflow_provider_konduktor.exceptions import SpecError

LOGS_FOLDER = "~/konduktor_logs"


def launch(command: Command) -> int:
    args, console = command.args, command.console
    if args.dryrun:
        return files.render(command)
    arguments = task_arguments(args, will_launch=True)
    try:
        ref = command.hook.launch(args.file, namespace=args.namespace, **arguments)
    except SpecError as error:
        if "is undefined" in str(error) or "has no attribute" in str(error):
            raise SpecError(f"{error}\nWith no DAG, give such a value with --var.") from None
        raise error from None
    console.info("Launched %s in the namespace %s.", ref.name, ref.namespace)
    if args.detach_run:
        console.print_result(asdict(ref), ref.name)
        return SUCCESS
    with command.session() as (session, _):
        # With --output json, standard output is kept for the outcome.
        show = console.info_lines if console.as_json else console.lines
        outcome = _follow(command, session, ref, show, recovers=True)
        if outcome.gave_up:
            session.call(stopping.delete, ref)
            console.info("Stopped %s, because %s.", ref.name, outcome.reason_to_stop)
    console.print_result(asdict(outcome.job) | {"failure": outcome.failure and asdict(outcome.failure)})
    return _report_outcome(command, outcome)


def status(command: Command) -> int:
    name = command.args.job
    events: list[Event] = []
    with command.session() as (session, namespace):
        if name is None:
            states = session.call(lookup.list_states, namespace, command.args.selector)
            states = sorted(states, key=lambda state: (-state.launched_at, state.ref.name))
            text = _table(states) if states else f"There is no job in {namespace}."
            command.console.print_result(list(map(_as_json, states)), text)
            return SUCCESS
        try:
            name = log_download.find(session, JobRef(name, namespace), command.hook.log, use_store=False).name
        except NotFound:
            raise _not_found(name, namespace) from None
        if (state := session.call(lookup.get_state, JobRef(name, namespace))) is None:
            raise _not_found(name, namespace)
        outcome = session.follow(state.ref, JobMonitorOptions(seconds=0), events.append)
        outcome = outcome and with_result_from_bucket(session, outcome, command.hook.log)
    notes = [event.text for event in events if isinstance(event, Note)]
    failure, result = (outcome.failure, outcome.job.result) if outcome else (None, None)
    data = _as_json(state) | {"result": result, "failure": failure and asdict(failure), "notes": notes}
    lines = [_table([state]), *notes]
    if failure:
        lines.append(str(failure.error()))
    elif result is not None:
        lines.append(f"Its result: {json.dumps(result)}")
    command.console.print_result(data, "\n".join(lines))
    return SUCCESS


def logs(command: Command) -> int:
    args, console, rank = command.args, command.console, command.args.rank or 0
    _check_log_flags(command)
    since = args.since and args.since * 3600
    if args.sync_down:
        folder = args.to or LOGS_FOLDER
        saved = command.hook.download_logs(args.job, folder, namespace=args.namespace, since=since)
        console.print_result(asdict(saved), saved.location)
        return SUCCESS

    def show(lines: Iterable[str]) -> None:
        if console.as_json:
            lines = (json.dumps({"rank": rank, "line": line}) for line in lines)
        console.lines(lines)

    with command.session() as (session, namespace):
        ref = JobRef(args.job, namespace)
        # The log store is not needed to follow a JobSet whose full name is given.
        use_store = not (args.follow and session.call(lookup.find_jobset, ref))
        found = log_download.find(session, ref, command.hook.log, since, use_store)
        if args.follow and found.jobset:
            file_of_rank(found, rank)  # This raises if the job has no such rank.
            return _report_outcome(command, _follow(command, session, JobRef.of(found.jobset), show))
        lines = log_download.rank_lines(session, found, rank, args.tail, command.hook.log)
        show(lines)
    if args.follow:
        raise NotFound(f"{found.name} is gone, so how it ended is not known.")
    if not lines and args.tail != 0:
        console.info("It has printed nothing yet. `airflow konduktor status %s` shows its state.", found.name)
    return SUCCESS


def stop(command: Command) -> int:
    return command.for_each_name(lambda session, *ref: session.call(suspension.suspend, JobRef(*ref)))


def start(command: Command) -> int:
    return command.for_each_name(lambda session, *ref: session.call(suspension.resume, JobRef(*ref)))


def down(command: Command) -> int:
    def delete(session: Session, name: str, namespace: str) -> str:
        if not session.call(stopping.delete_and_wait, JobRef(name, namespace)):
            raise _not_found(name, namespace)
        return f"{name} is deleted, and its pods are gone."

    return command.for_each_name(delete)


def _check_log_flags(command: Command) -> None:
    args = command.args
    if args.sync_down and (args.follow or (args.tail, args.rank) != (None, None)):
        raise SpecError("--sync-down takes every rank's whole log. Leave out --follow, --tail and --rank.")
    if args.to is not None and not args.sync_down:
        raise SpecError("--to is for --sync-down.")
    if args.follow and args.tail is not None:
        raise SpecError("--follow starts at the log's beginning. Leave out --tail.")


def _follow(
    command: Command,
    session: Session,
    ref: JobRef,
    show: Callable[[Iterable[str]], None],
    recovers: bool = False,
) -> Outcome:
    rank = command.args.rank or 0

    def on_event(event: Event) -> None:
        if isinstance(event, Note):
            command.console.info("%s", event.text)
        elif isinstance(event, Output) and event.lines:
            prefix = "" if event.label == f"rank {rank}" else f"[{event.label}] "
            show(prefix + line for line in event.lines)

    try:
        if state := session.call(lookup.get_state, ref):
            size = sum(group.replicas * group.pods_per_job for group in state.groups.values())
            if rank >= size and not (state.items and state.items.earlier):
                command.console.warning("%s has no rank %s, since its last is %s.", ref.name, rank, size - 1)
        outcome = session.follow(ref, JobMonitorOptions((rank,), recovers=recovers), on_event)
    except (KeyboardInterrupt, BrokenPipeError):
        args = command.args
        values = {"conn-id": args.conn_id, "kubeconfig": args.kubeconfig, "context": args.context}
        flags = "".join(f" --{flag} {shlex.quote(value)}" for flag, value in values.items() if value)
        down_command = f"airflow konduktor down {ref.name} -n {ref.namespace}{flags}"
        command.console.info(f"{ref.name} goes on. To end it: {down_command}")
        raise
    assert outcome is not None
    return with_result_from_bucket(session, outcome, command.hook.log)


def _report_outcome(command: Command, outcome: Outcome) -> int:
    """Print how the job ended, and return the command's exit code."""
    if outcome.failure:
        error = outcome.failure.error()
        command.console.error("%s", error)
        return exit_code(error)
    result = "" if outcome.job.result is None else f" Its result: {json.dumps(outcome.job.result)}"
    command.console.info("%s completed.%s", outcome.job.name, result)
    return SUCCESS


def _not_found(name: str, namespace: str) -> NotFound:
    return NotFound(f"There is no JobSet {namespace}/{name}. `airflow konduktor status` lists the jobs.")


def _as_json(state: JobState) -> dict[str, Any]:
    metadata = state.jobset["metadata"]
    data = asdict(summarize(state, time.time()))
    del data["result"]
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(state.launched_at))
    data |= {"gpus": gpus(state), "queue": state.queue, "created": created}
    for key in ("dag_id", "task_id", "run_id"):
        data[key] = metadata.get("annotations", {}).get(PREFIX + key.replace("_", "-"))
    return data


def _table(states: list[JobState]) -> str:
    rows = []
    for state in states:
        job, age = _as_json(state), duration(max(time.time() - state.launched_at, 0))
        task = job["dag_id"] and f"{job['dag_id']}.{job['task_id']}"
        cells = [job[key] for key in ("name", "state", "num_nodes", "gpus", "restarts", "queue")]
        rows.append([*cells, age, task])
    return table("NAME STATE NODES GPUS RESTARTS QUEUE AGE TASK", rows)
