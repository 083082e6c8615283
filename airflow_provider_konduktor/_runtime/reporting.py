"""Write a task's log, XComs and asset events, in the same way whether or not the task defers."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

from airflow.sdk import Context

from airflow_provider_konduktor._airflow.task_context import asset_outlets
from airflow_provider_konduktor._airflow.xcom_readers import xcom_readers
from airflow_provider_konduktor._core.checks.check import FAILED, OK, WARNING, Check
from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.status.outcome import Failure, Outcome
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition, Note, Output
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutOutcome
from airflow_provider_konduktor.exceptions import ClusterError

# Airflow's UI folds a log at these markers, but only if they start a line, so they get no prefix.
GROUP_MARKERS = ("::group::", "::endgroup::")
# A batch of this many lines becomes one log record, since a record costs Airflow far more than its text.
BURST_LINES = 50
MAX_XCOM_KEY = 512
# The pod's scripts begin a line with this, for example when progress is lost.
POD_WARNING = "konduktor: warning: "


def log_event(log: Logger, event: Event) -> None:
    if isinstance(event, Note):
        log.info("%s", event.text)
    elif isinstance(event, Output):
        for record in _records(event):
            (log.warning if POD_WARNING in record else log.info)("%s", record)


def event_logger(log: Logger, position: LogPosition | None = None) -> Callable[[Event], None]:
    """Return a callback that logs each event of a monitor, and advances `position` past it."""
    return (position or LogPosition()).tracking(partial(log_event, log))


def _records(output: Output) -> Iterator[str]:
    prefix = f"[{output.label}] "
    separator = f"\n{prefix}"
    kinds = groupby(output.lines, lambda line: (line.startswith(GROUP_MARKERS), POD_WARNING in line))
    for (are_markers, are_warnings), group in kinds:
        if are_markers:
            yield from group
        elif are_warnings or len(output.lines) < BURST_LINES:
            yield from (prefix + line for line in group)
        else:
            yield prefix + separator.join(group)


def log_last_lines(log: Logger, lines: Mapping[str, list[str]], failure: Failure | None = None) -> None:
    """Log the last lines of each rank, except those that the error for `failure` will show."""
    shown = f"rank {failure.rank}" if failure and failure.last_lines else None
    for label, tail in lines.items():
        if label != shown:
            log.info("%s", "\n    ".join([f"The last lines of {label}:", *tail]))


def report_outcome(log: Logger, context: Context, outcome: Outcome, resumed: bool) -> dict[str, Any]:
    """Return the job's summary, or raise its error.

    A task that has resumed prints the job's last lines, because the triggerer's own log may have been lost.
    """
    if resumed or outcome.stalled:
        log_last_lines(log, outcome.last_lines, outcome.failure)
    ti, job = context["ti"], outcome.job
    if failure := outcome.failure or _lost_result_failure(context["task"], outcome):
        push_and_raise(context, {"failure": asdict(failure)}, failure.error())
    ran = "" if job.run_seconds is None else f" in {duration(job.run_seconds)}"
    restarts = {0: "", 1: ", after 1 restart"}.get(job.restarts, f", after {job.restarts} restarts")
    log.info("%s completed%s%s.", job.name, ran, restarts)
    return asdict(job) | {"map_index": ti.map_index}


def _lost_result_failure(task: Any, outcome: Outcome) -> Failure | None:
    """Return a failure if another task would get None in place of a result that is gone.

    Nothing shows whether the job wrote a result, so a job whose result no task takes still succeeds.
    """
    if not outcome.result_is_lost:
        return None
    readers = sorted({reader for reader, key in xcom_readers(task) if _holds_result(task, key)})
    if not readers:
        return None
    summary = (
        f"{outcome.job.name} completed, but its result was lost with rank 0's pod or node, and these "
        f"tasks need the result: {', '.join(readers)}. Clear the task that launches the job to run it again. "
        "If the connection has a bucket that Airflow can read, a result outlasts its pod."
    )
    return Failure("ResultError", summary)


def _holds_result(task: Any, key: str) -> bool:
    """Return whether the task's XCom with that key holds the job's result, or a part of it."""
    # @task.konduktor pushes the job's summary as job.*, and the function's value under every other key.
    if hasattr(task, "python_callable"):
        return not key.startswith("job.")
    return key.partition(".")[0] in ("return_value", "result")


def publish(log: Logger, context: Context, summary: dict[str, Any]) -> dict[str, Any]:
    """Pass a job's summary on to other tasks and DAGs, and return it."""
    update_outlet_events(context, summary)
    if getattr(context["task"], "do_xcom_push", True) and isinstance(summary.get("result"), dict):
        # Airflow resolves output["result"]["accuracy"] to None with no error, so each key of the result gets
        # an XCom of its own.
        for key, value in summary["result"].items():
            name = f"result.{key}"
            if _can_name_xcom(name):
                context["ti"].xcom_push(name, value)
            else:
                log.warning("Result key %r cannot name an XCom. Read it from the XCom result.", key[:80])
    return summary


def update_outlet_events(context: Context, summary: Mapping[str, Any]) -> None:
    """Add the summary to the task's asset events, keeping any keys that the DAG's author has set."""
    for outlet in asset_outlets(context):
        event = context["outlet_events"][outlet]
        event.extra = dict(summary) | event.extra


def report_rollout(log: Logger, context: Context, outcome: RolloutOutcome) -> dict[str, Any]:
    """Return the task's value for a rollout, or raise the rollout's error."""
    if outcome.failure:
        push_and_raise(context, {"failure": asdict(outcome.failure)}, outcome.failure.error())
    served = outcome.deployment
    where = f" at {served.endpoint}" if served.endpoint else ""
    count = "1 replica" if served.replicas == 1 else f"{served.replicas} replicas"
    log.info("Revision %s of %s serves%s, with %s.", served.revision, served.name, where, count)
    update_outlet_events(context, server_summary(served))
    return server_summary(served)


def report_checks(
    log: Logger, context: Context, checks: list[Check], required: Collection[str]
) -> dict[str, Any]:
    """Log the checks and return them by name, or raise if one has failed."""
    report, failed = {}, []
    for check in checks:
        report[check.name] = {"status": check.status, "detail": check.detail, "remedy": check.remedy}
        if check.status == FAILED or (check.name in required and check.status != OK):
            failed.append(check)
            log.error("%s", check)
        elif check.status == WARNING:
            log.warning("%s", check)
        else:
            log.info("%s", check)
    if failed:
        push_and_raise(context, report, ClusterError("\n".join(map(str, failed))))
    return report


def push_and_raise(context: Context, report: Mapping[str, Any], error: Exception) -> NoReturn:
    """Push each key of `report` as an XCom, so that a failure callback can read it, and raise `error`."""
    if getattr(context["task"], "do_xcom_push", True):
        for key, value in report.items():
            context["ti"].xcom_push(key, value)
    raise error


def server_summary(served: DeploymentSummary) -> dict[str, Any]:
    """Return the part of a Deployment's summary that a task returns."""
    keys = ("name", "namespace", "endpoint", "revision", "replicas", "metadata", "resources")
    return {key: getattr(served, key) for key in keys} | {"canary": None}


def _can_name_xcom(key: str) -> bool:
    # Airflow's client puts the key in a URL's path without quoting it.
    altered = re.search(r"[#?]|%[0-9A-Fa-f]{2}|/\.{0,2}(/|$)", key)
    return len(key) <= MAX_XCOM_KEY and key.isprintable() and not altered
