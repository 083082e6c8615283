"""Run the commands `serve status` and `serve down`."""

from dataclasses import asdict

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.serving.lookup import list_servers, read_summary
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import SUCCESS, Command


def status(command: Command) -> int:
    with command.clusters() as (clusters, namespace):
        if (name := command.args.server) is None:
            servers = clusters.session().call(list_servers, namespace)
            servers += places.read_elsewhere(
                clusters, places.DEPLOYMENT, namespace, _read_server, command.console
            )
        elif server := command.hook.get_deployment(name, namespace=namespace):
            servers = [server]
        else:
            raise _not_found(name, namespace)
    rows = []
    for server in servers:
        ready = f"{server.ready_replicas}/{server.replicas}"
        rolled_out = "yes" if server.rolled_out else "no"
        rows.append((server.name, ready, rolled_out, server.revision, server.endpoint))
    text = f"There is no server in {namespace}."
    if servers:
        text = table("NAME READY ROLLED_OUT REVISION ENDPOINT", rows)
    command.console.print_result(asdict(servers[0]) if name else list(map(asdict, servers)), text)
    return SUCCESS


def down(command: Command) -> int:
    def delete(clusters: Clusters, ref: JobRef) -> str:
        if not places.delete(clusters, places.DEPLOYMENT, ref):
            raise _not_found(ref.name, ref.namespace)
        return f"{ref.name} is deleted, and its pods are gone."

    return command.for_each_name(delete)


def _read_server(session: Session, place: places.Place) -> DeploymentSummary | None:
    is_there = session.call(places.exists, places.DEPLOYMENT, place.ref)
    return session.call(read_summary, place.rollout_ref) if is_there else None


def _not_found(name: str, namespace: str) -> NotFound:
    return NotFound(f"There is no Deployment {namespace}/{name}.")
