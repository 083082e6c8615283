"""Do the work of the node operators, and return their report or fail the task."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.logstore.backends import create_store
from airflow_provider_konduktor._core.nodes.health import Health, Policy, check_nodes
from airflow_provider_konduktor._core.nodes.kernel import JobSource, StoreSource
from airflow_provider_konduktor._core.nodes.labelling import Labelling, label_nodes
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.reporting import event_logger, push_and_raise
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

        def run(cluster: Cluster) -> AsyncGenerator[Any, None]:
            return label_nodes(cluster, probe_options, selector, formats, options.image, wait)

        report = session.stream(run, Labelling, event_logger(task.log))
    assert report is not None
    if report.failed:
        error = ClusterError(f"Not labelled: {_summarize(report.failed)}")
        push_and_raise(task.context, asdict(report), error)
    return asdict(report)


def check_health(options: NodeHealthOptions, task: TaskHandle) -> dict[str, Any]:
    with task.session() as session:
        probe_options = _probe_options(session, options)
        settings, stream = session.settings, options.kernel_log_stream
        if stream and not settings.log_store:
            raise SpecError("kernel_log_stream needs a connection with a log_store.")
        by_job = JobSource(settings.installation().helper_image, _kernel_log_file(options.kernel_log_file))

        def run(cluster: Cluster) -> AsyncGenerator[Any, None]:
            source: JobSource | StoreSource = by_job
            if stream and settings.log_store:
                source = StoreSource(create_store(settings.log_store, cluster), stream, options.since)
            return check_nodes(cluster, probe_options, options.node_selector or "", source, options.policy)

        report = session.stream(run, Health, event_logger(task.log))
    assert report is not None
    problems = []
    if report.held_back:
        names = ", ".join(report.held_back[:MAX_NAMED])
        more = " and more" if len(report.held_back) > MAX_NAMED else ""
        problems.append(f"Faulty and still in use, since max_share allows no more taints: {names}{more}.")
    if report.unread:
        problems.append(f"No kernel log was read from {_summarize(report.unread)}")
    if problems:
        push_and_raise(task.context, asdict(report), ClusterError(" ".join(problems)))
    return asdict(report)


def _probe_options(session: Session, options: NodeOptions) -> ProbeOptions:
    return ProbeOptions(session.namespace(options.namespace), options.timeout, session.settings.pull_secrets)


def _kernel_log_file(rendered: object) -> str | None:
    if not rendered:
        return None
    if isinstance(rendered, str) and rendered.startswith("/"):
        return rendered
    raise SpecError(f"kernel_log_file must be an absolute path on the nodes, not {rendered!r}.")


def _summarize(reasons: Mapping[str, str]) -> str:
    sentences = [f"{node}: {reason.rstrip('.')}." for node, reason in reasons.items()]
    more = f" And {len(reasons) - MAX_NAMED} more." if len(reasons) > MAX_NAMED else ""
    return " ".join(sentences[:MAX_NAMED]) + more
