"""Run the node operators' work, and turn its report into a task's end."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from airflow_provider_konduktor._core.logstore.kinds import store_at
from airflow_provider_konduktor._core.nodes.health import Health, Policy, check_nodes
from airflow_provider_konduktor._core.nodes.kernel import ByJob, FromStore
from airflow_provider_konduktor._core.nodes.labelling import Labelling, label_nodes
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.reporting import event_logger, fail_with
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor.exceptions import ClusterError, SpecError

MAX_NAMED = 5


@dataclass(frozen=True)
class NodeOptions:
    """The arguments that both node operators have."""

    namespace: str | None
    node_selector: str
    timeout: float


@dataclass(frozen=True)
class GpuLabelOptions(NodeOptions):
    wait_for_completion: bool
    image: str


@dataclass(frozen=True)
class NodeHealthOptions(NodeOptions):
    kernel_log_file: str | None
    kernel_log_stream: Mapping[str, str] | None
    since: float
    policy: Policy


def label(options: GpuLabelOptions, task: TaskHandle) -> dict[str, Any]:
    with task.session() as session:
        probe_options, formats = _probe_options(session, options), session.settings.gpu_formats()
        selector, wait = options.node_selector or "", options.wait_for_completion
        report = session.relay(
            lambda cluster: label_nodes(cluster, probe_options, selector, formats, options.image, wait),
            Labelling,
            event_logger(task.log),
        )
    assert report is not None
    if report.failed:
        fail_with(task.context, asdict(report), ClusterError(f"Not labelled: {_listed(report.failed)}"))
    return asdict(report)


def check_health(options: NodeHealthOptions, task: TaskHandle) -> dict[str, Any]:
    with task.session() as session:
        probe_options, settings, stream = (
            _probe_options(session, options),
            session.settings,
            options.kernel_log_stream,
        )
        if stream and not settings.log_store:
            raise SpecError("kernel_log_stream needs a connection with a log_store.")
        by_job = ByJob(settings.installation().helper_image, _kernel_log_file(options.kernel_log_file))
        report = session.relay(
            lambda cluster: check_nodes(
                cluster,
                probe_options,
                options.node_selector or "",
                FromStore(store_at(settings.log_store, cluster), stream, options.since)
                if stream and settings.log_store
                else by_job,
                options.policy,
            ),
            Health,
            event_logger(task.log),
        )
    assert report is not None
    troubles = []
    if report.held_back:
        names = ", ".join(report.held_back[:MAX_NAMED]) + " and more" * (len(report.held_back) > MAX_NAMED)
        troubles.append(f"Faulty and still in use, since max_share allows no more taints: {names}.")
    if report.unread:
        troubles.append(f"No kernel log was read from {_listed(report.unread)}")
    if troubles:
        fail_with(task.context, asdict(report), ClusterError(" ".join(troubles)))
    return asdict(report)


def _probe_options(session: Session, options: NodeOptions) -> ProbeOptions:
    return ProbeOptions(session.namespace(options.namespace), options.timeout, session.settings.pull_secrets)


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
