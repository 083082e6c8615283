"""launch, status, logs, stop, start and down."""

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
from airflow_provider_konduktor._core.jobs.watch.monitor import JobMonitorOptions
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.manifests.identity import PREFIX
from airflow_provider_konduktor._core.monitor.events import Event, Note, Output
from airflow_provider_konduktor._runtime.admin import log_download
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.cli import files
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import DONE, Call, code_of
from airflow_provider_konduktor.cli.task_flags import task_arguments
from airflow_provider_konduktor.exceptions import SpecError

LOGS_FOLDER = "~/konduktor_logs"


def launch(call: Call) -> int:
    args, console = call.args, call.console
    if args.dryrun:
        return files.render(call)
    arguments = task_arguments(args, for_real=True)
    try:
        ref = call.hook.launch(args.file, namespace=args.namespace, **arguments)
    except SpecError as error:
        undefined = "is undefined" in str(error) or "has no attribute" in str(error)
        raise (
            SpecError(f"{error}\nWith no DAG, give such a value with --var.") if undefined else error
        ) from None
    console.info("Launched %s in the namespace %s.", ref.name, ref.namespace)
    if args.detach_run:
        console.answer(asdict(ref), ref.name)
        return DONE
    with call.session() as (session, _):
        # With json, standard output is kept for the outcome.
        outcome = _follow(call, session, ref, _to_stderr(call) if console.as_json else console.lines)
        if outcome.gave_up:
            session.call(stopping.delete, ref)
            console.info("Stopped %s, because %s.", ref.name, outcome.reason_to_stop)
    console.answer(asdict(outcome.job) | {"failure": outcome.failure and asdict(outcome.failure)})
    return _concluded(call, outcome)


def status(call: Call) -> int:
    name, notes = call.args.job, list[Event]()
    with call.session() as (session, namespace):
        if name is None:
            states = sorted(
                session.call(lookup.list_states, namespace, call.args.selector), key=_newest_first
            )
            text = _table(states) if states else f"There is no job in {namespace}."
            call.console.answer(list(map(_described, states)), text)
            return DONE
        try:
            name = log_download.find(session, JobRef(name, namespace), call.hook.log, stored=False).name
        except NotFound:
            raise _missing(name, namespace) from None
        if (state := session.call(lookup.get_state, JobRef(name, namespace))) is None:
            raise _missing(name, namespace)
        outcome = session.follow(state.ref, JobMonitorOptions(seconds=0), notes.append)
    told = [each.text for each in notes if isinstance(each, Note)]
    failure, result = (outcome.failure, outcome.job.result) if outcome else (None, None)
    data = _described(state) | {"result": result, "failure": failure and asdict(failure), "notes": told}
    ending = (
        [str(failure.error())] if failure else [] if result is None else [f"Its result: {json.dumps(result)}"]
    )
    call.console.answer(data, "\n".join([_table([state]), *told, *ending]))
    return DONE


def logs(call: Call) -> int:
    args, console, rank = call.args, call.console, call.args.rank or 0
    _check_log_flags(call)
    since = args.since and args.since * 3600
    if args.sync_down:
        got = call.hook.download_logs(args.job, args.to or LOGS_FOLDER, namespace=args.namespace, since=since)
        console.answer(asdict(got), got.location)
        return DONE

    def show(lines: Iterable[str]) -> None:
        console.lines(
            (json.dumps({"rank": rank, "line": each}) for each in lines) if console.as_json else lines
        )

    with call.session() as (session, namespace):
        ref = JobRef(args.job, namespace)
        # To follow a JobSet that is named in full, the store is not needed.
        stored = not (args.follow and session.call(lookup.find_jobset, ref))
        found = log_download.find(session, ref, call.hook.log, since, stored)
        if args.follow and found.jobset:
            file_of_rank(found, rank)
            return _concluded(call, _follow(call, session, JobRef.of(found.jobset), show))
        show(lines := log_download.rank_lines(session, found, rank, args.tail, call.hook.log))
    if args.follow:
        raise NotFound(f"{found.name} is gone, so how it ended is not known.")
    if not lines and args.tail != 0:
        console.info(
            "It has printed nothing yet. `airflow konduktor status %s` says how it stands.", found.name
        )
    return DONE


def stop(call: Call) -> int:
    return call.for_each_name(lambda session, *place: session.call(suspension.suspend, JobRef(*place)))


def start(call: Call) -> int:
    return call.for_each_name(lambda session, *place: session.call(suspension.resume, JobRef(*place)))


def down(call: Call) -> int:
    def delete(session: Session, name: str, namespace: str) -> str:
        if not session.call(stopping.delete_and_wait, JobRef(name, namespace)):
            raise _missing(name, namespace)
        return f"{name} is deleted, and its pods are gone."

    return call.for_each_name(delete)


def _check_log_flags(call: Call) -> None:
    args = call.args
    if args.sync_down and (args.follow or (args.tail, args.rank) != (None, None)):
        raise SpecError("--sync-down takes every rank's whole log. Leave out --follow, --tail and --rank.")
    if args.to is not None and not args.sync_down:
        raise SpecError("--to is for --sync-down.")
    if args.follow and args.tail is not None:
        raise SpecError("--follow starts at the log's beginning. Leave out --tail.")


def _to_stderr(call: Call) -> Callable[[Iterable[str]], None]:
    return lambda lines: call.console.info("\n".join(lines))


def _follow(call: Call, session: Session, ref: JobRef, show: Callable[[Iterable[str]], None]) -> Outcome:
    rank = call.args.rank or 0

    def tell(event: Event) -> None:
        if isinstance(event, Note):
            call.console.info("%s", event.text)
        elif isinstance(event, Output) and event.lines:
            show(
                event.lines
                if event.label == f"rank {rank}"
                else (f"[{event.label}] {x}" for x in event.lines)
            )

    try:
        state = session.call(lookup.get_state, ref)
        if state and rank >= (
            size := sum(each.replicas * each.pods_per_job for each in state.groups.values())
        ):
            call.console.warning("%s has no rank %s, since its last is %s.", ref.name, rank, size - 1)
        outcome = session.follow(ref, JobMonitorOptions((rank,)), tell)
    except (KeyboardInterrupt, BrokenPipeError):
        given = {
            "conn-id": call.args.conn_id,
            "kubeconfig": call.args.kubeconfig,
            "context": call.args.context,
        }
        flags = "".join(f" --{flag} {shlex.quote(value)}" for flag, value in given.items() if value)
        call.console.info(
            f"{ref.name} goes on. To end it: airflow konduktor down {ref.name} -n {ref.namespace}{flags}"
        )
        raise
    assert outcome is not None
    return outcome


def _concluded(call: Call, outcome: Outcome) -> int:
    if outcome.failure:
        call.console.error("%s", error := outcome.failure.error())
        return code_of(error)
    result = "" if outcome.job.result is None else f" Its result: {json.dumps(outcome.job.result)}"
    call.console.info("%s completed.%s", outcome.job.name, result)
    return DONE


def _missing(name: str, namespace: str) -> NotFound:
    return NotFound(
        f"There is no JobSet {namespace}/{name}. `airflow konduktor status` lists those that there are."
    )


def _newest_first(state: JobState) -> tuple[float, str]:
    return -state.created_at, state.ref.name


def _described(state: JobState) -> dict[str, Any]:
    metadata = state.jobset["metadata"]
    origin = {
        key: metadata.get("annotations", {}).get(PREFIX + key.replace("_", "-"))
        for key in ("dag_id", "task_id", "run_id")
    }
    summary = {key: value for key, value in asdict(state.summary(time.time())).items() if key != "result"}
    return (
        summary
        | {"gpus": state.gpus, "queue": state.queue, "created": metadata["creationTimestamp"]}
        | origin
    )


def _table(states: list[JobState]) -> str:
    rows = []
    for state in states:
        job, age = _described(state), duration(max(time.time() - state.created_at, 0))
        task = job["dag_id"] and f"{job['dag_id']}.{job['task_id']}"
        rows.append(
            (*(job[key] for key in ("name", "state", "num_nodes", "gpus", "restarts", "queue")), age, task)
        )
    return table("NAME STATE NODES GPUS RESTARTS QUEUE AGE TASK", rows)
