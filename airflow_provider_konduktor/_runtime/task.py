"""Give run-time code the few parts of a task that it may use."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from airflow.sdk import Context

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Connector, Session
from airflow_provider_konduktor.links import KONDUKTOR_KEY, LinkTarget, publish_links


@dataclass(frozen=True)
class TaskHandle:
    """One try of a task on a worker.

    Attributes:
        on_sigterm: Takes a function, and calls it if the worker gets SIGTERM before or during the block.
        link_urls: The operator's dict of its links, which Airflow asks for when the worker exits.
    """

    context: Context
    log: Logger
    conn_id: str | None
    on_sigterm: Callable[[Callable[[], None]], AbstractContextManager[None]]
    link_urls: dict[str, str]

    @contextmanager
    def clusters(self) -> Iterator[Clusters]:
        """Yield the task's clusters, whose calls SIGTERM interrupts."""
        with Clusters(Connector.of(self.conn_id)) as clusters, self.on_sigterm(clusters.interrupt):
            yield clusters

    @contextmanager
    def session(self) -> Iterator[Session]:
        with self.clusters() as clusters:
            yield clusters.session()

    def link_to(self, clusters: Clusters, address: str | None, kind: str, name: str, namespace: str) -> None:
        """Point the task's buttons in Airflow's UI at a JobSet or a Deployment in one of `clusters`."""
        target = LinkTarget(kind, name, namespace, address or self.conn_id or "")
        if LinkTarget.in_link(self.link_urls.get(KONDUKTOR_KEY)) != target:
            grafana_url = clusters.settings(address).grafana_url
            self.link_urls.update(publish_links(self.context["ti"], target, grafana_url))
