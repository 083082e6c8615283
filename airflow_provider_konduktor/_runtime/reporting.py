"""What a task shows of a job or a rollout: its log, XComs and asset events, alike if it defers."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any, NoReturn

from airflow.sdk import Context

from airflow_provider_konduktor._airflow.task_context import asset_outlets
from airflow_provider_konduktor._core.checks.check import FAILED, OK, WARNING, Check
from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor._core.jobs.status.outcome import Failure, Outcome
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.monitor.events import Event, LogPosition, Note, Output
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutOutcome
from airflow_provider_konduktor.exceptions import ClusterError

# Airflow's UI folds a log at these, but only at the start of a line.
GROUP_MARKERS = ("::group::", "::endgroup::")
# So many lines at once share one record, since Airflow spends far more on a record than on its text.
BURST_LINES = 50
MAX_XCOM_KEY = 512


def log_event(log: Logger, event: Event) -> None:
    if isinstance(event, Note):
        log.info("%s", event.text)
    elif isinstance(event, Output):
        for record in _records(event):
            log.info("%s", record)


def event_logger(log: Logger, position: LogPosition | None = None) -> Callable[[Event], None]:
    """Return a callback that logs each event of a monitor, and advances `position` past it."""

    def on_event(event: Event) -> None:
        log_event(log, event)
        if position:
            position.advance(event)

    return on_event


def _records(output: Output) -> Iterator[str]:
    prefix = f"[{output.label}] "
    between = f"\n{prefix}"
    for are_markers, group in groupby(output.lines, lambda line: line.startswith(GROUP_MARKERS)):
        if are_markers:
            yield from group
        elif len(output.lines) < BURST_LINES:
            yield from (prefix + line for line in group)
        else:
            yield prefix + between.join(group)


def log_last_lines(log: Logger, lines: Mapping[str, list[str]], failure: Failure | None = None) -> None:
    """The error itself shows those of the rank that failed."""
    shown = f"rank {failure.rank}" if failure and failure.last_lines else None
    for label, last in lines.items():
        if label != shown:
            log.info("%s", "\n    ".join([f"The last lines of {label}:", *last]))


def conclude(log: Logger, context: Context, outcome: Outcome, resumed: bool) -> dict[str, Any]:
    """The job's summary, or its error. After a deferral, the triggerer's own log may have been lost."""
    if resumed or outcome.stalled:
        log_last_lines(log, outcome.last_lines, outcome.failure)
    ti, job = context["ti"], outcome.job
    if outcome.failure:
        fail_with(context, {"failure": asdict(outcome.failure)}, outcome.failure.error())
    ran = "" if job.run_seconds is None else f" in {duration(job.run_seconds)}"
    restarts = {0: "", 1: ", after 1 restart"}.get(job.restarts, f", after {job.restarts} restarts")
    log.info("%s completed%s%s.", job.name, ran, restarts)
    return asdict(job) | {"map_index": ti.map_index}


def publish(log: Logger, context: Context, summary: dict[str, Any]) -> dict[str, Any]:
    """Hand a job's summary on to other tasks and DAGs, and return it."""
    update_outlet_events(context, summary)
    if getattr(context["task"], "do_xcom_push", True) and isinstance(summary.get("result"), dict):
        # output["result"]["accuracy"] would silently give None, so each key is an XCom of its own.
        for key, value in summary["result"].items():
            if _can_name_xcom(name := f"result.{key}"):
                context["ti"].xcom_push(name, value)
            else:
                log.warning(
                    "The result's key %r cannot name an XCom. Read it from the XCom result.", key[:80]
                )
    return summary


def update_outlet_events(context: Context, summary: Mapping[str, Any]) -> None:
    """What the DAG's author has put in an event stays."""
    for outlet in asset_outlets(context):
        event = context["outlet_events"][outlet]
        event.extra = dict(summary) | event.extra


def conclude_rollout(log: Logger, context: Context, ending: RolloutOutcome) -> dict[str, Any]:
    """The task's return value, or its error."""
    if ending.failure:
        fail_with(context, {"failure": asdict(ending.failure)}, ending.failure.error())
    served = ending.deployment
    where = f" at {served.endpoint}" if served.endpoint else ""
    count = "1 replica" if served.replicas == 1 else f"{served.replicas} replicas"
    log.info("Revision %s of %s serves%s, with %s.", served.revision, served.name, where, count)
    update_outlet_events(context, returned(served))
    return returned(served)


def conclude_checks(
    log: Logger, context: Context, checks: list[Check], required: Collection[str]
) -> dict[str, Any]:
    """The task's return value, or its error."""
    failed = [
        each for each in checks if each.status == FAILED or (each.name in required and each.status != OK)
    ]
    for each in checks:
        (log.error if each in failed else log.warning if each.status == WARNING else log.info)("%s", each)
    report = {
        each.name: {key: getattr(each, key) for key in ("status", "detail", "remedy")} for each in checks
    }
    if failed:
        fail_with(context, report, ClusterError("\n".join(map(str, failed))))
    return report


def fail_with(context: Context, report: Mapping[str, Any], error: Exception) -> NoReturn:
    """Each key of what it would have returned is still an XCom, for a callback."""
    if getattr(context["task"], "do_xcom_push", True):
        for key, value in report.items():
            context["ti"].xcom_push(key, value)
    raise error


def returned(served: DeploymentSummary) -> dict[str, Any]:
    return {
        key: getattr(served, key)
        for key in ("name", "namespace", "endpoint", "revision", "replicas", "metadata")
    }


def _can_name_xcom(key: str) -> bool:
    # Airflow's client puts the key in a URL's path without quoting it.
    altered = re.search(r"[#?]|%[0-9A-Fa-f]{2}|/\.{0,2}(/|$)", key)
    return len(key) <= MAX_XCOM_KEY and key.isprintable() and not altered
