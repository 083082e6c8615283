"""Run the node operators' work, and turn its report into a task's end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor._core.logstore.kinds import store_at
from airflow_provider_konduktor._core.nodes.health import Health, Policy, check_nodes
from airflow_provider_konduktor._core.nodes.kernel import ByJob, FromStore
from airflow_provider_konduktor._core.nodes.labelling import Labelling, label_nodes
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions
from airflow_provider_konduktor._runtime.connection.session import Session, open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.reporting import fail_with, log_event
from airflow_provider_konduktor.exceptions import ClusterError, SpecError

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_konduktor.operators.cluster import GpuLabelOperator, NodeHealthOperator

MAX_NAMED = 5


def label(operator: GpuLabelOperator, context: Context) -> dict[str, Any]:
    with (
        open_session(load_settings(operator.konduktor_conn_id)) as session,
        operator._waking(session.interrupt),
    ):
        options, formats = _probe_options(session, operator), session.settings.gpu_formats()
        selector, wait = operator.node_selector or "", operator.wait_for_completion
        report = session.relay(
            lambda cluster: label_nodes(cluster, options, selector, formats, operator.image, wait),
            Labelling,
            lambda event: log_event(operator.log, event),
        )
    assert report is not None
    if report.failed:
        fail_with(context, asdict(report), ClusterError(f"Not labelled: {_listed(report.failed)}"))
    return asdict(report)


def check_health(operator: NodeHealthOperator, context: Context) -> dict[str, Any]:
    policy = Policy(
        operator.taint,
        operator.max_share,
        operator.test,
        operator.test_image,
        operator.ignore,
        operator.count,
    )
    with (
        open_session(load_settings(operator.konduktor_conn_id)) as session,
        operator._waking(session.interrupt),
    ):
        options, settings, stream = (
            _probe_options(session, operator),
            session.settings,
            operator.kernel_log_stream,
        )
        if stream and not settings.log_store:
            raise SpecError("kernel_log_stream needs a connection with a log_store.")
        by_job = ByJob(settings.installation().helper_image, _kernel_log_file(operator.kernel_log_file))
        report = session.relay(
            lambda cluster: check_nodes(
                cluster,
                options,
                operator.node_selector or "",
                FromStore(store_at(settings.log_store, cluster), stream, operator.since)
                if stream and settings.log_store
                else by_job,
                policy,
            ),
            Health,
            lambda event: log_event(operator.log, event),
        )
    assert report is not None
    troubles = []
    if report.held_back:
        names = ", ".join(report.held_back[:MAX_NAMED]) + " and more" * (len(report.held_back) > MAX_NAMED)
        troubles.append(f"Faulty and still in use, since max_share allows no more taints: {names}.")
    if report.unread:
        troubles.append(f"No kernel log was read from {_listed(report.unread)}")
    if troubles:
        fail_with(context, asdict(report), ClusterError(" ".join(troubles)))
    return asdict(report)


def _probe_options(session: Session, operator: GpuLabelOperator | NodeHealthOperator) -> ProbeOptions:
    return ProbeOptions(
        session.namespace(operator.namespace), operator.timeout, session.settings.pull_secrets
    )


def _kernel_log_file(rendered: object) -> str | None:
    if not rendered:
        return None
    if isinstance(rendered, str) and rendered.startswith("/"):
        return rendered
    raise SpecError(f"kernel_log_file must be an absolute path on the nodes, not {rendered!r}.")


def _listed(reasons: Mapping[str, str]) -> str:
    more = f" And {len(reasons) - MAX_NAMED} more." * (len(reasons) > MAX_NAMED)
    return (
        " ".join(f"{node}: {reason.rstrip('.')}." for node, reason in list(reasons.items())[:MAX_NAMED])
        + more
    )
