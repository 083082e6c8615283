"""Run the commands `serve status` and `serve down`."""

from dataclasses import asdict

from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.serving.delete import delete_server
from airflow_provider_konduktor._core.serving.lookup import list_servers, read_summary
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import SUCCESS, Command


def status(command: Command) -> int:
    with command.session() as (session, namespace):
        if (name := command.args.server) is None:
            servers = session.call(list_servers, namespace)
        elif server := session.call(read_summary, RolloutRef(name, namespace)):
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
    def delete(session: Session, name: str, namespace: str) -> str:
        if not session.call(delete_server, RolloutRef(name, namespace)):
            raise _not_found(name, namespace)
        return f"{name} is deleted, and its pods are gone."

    return command.for_each_name(delete)


def _not_found(name: str, namespace: str) -> NotFound:
    return NotFound(f"There is no Deployment {namespace}/{name}.")
