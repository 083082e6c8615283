"""serve status and serve down."""

from dataclasses import asdict

from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.serving.delete import delete_server
from airflow_provider_konduktor._core.serving.lookup import list_servers, summary_of
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import DONE, Call


def status(call: Call) -> int:
    with call.session() as (session, namespace):
        if (name := call.args.server) is None:
            servers = session.call(list_servers, namespace)
        elif one := session.call(summary_of, RolloutRef(name, namespace)):
            servers = [one]
        else:
            raise _missing(name, namespace)
    rows = (
        (
            each.name,
            f"{each.ready_replicas}/{each.replicas}",
            "yes" if each.rolled_out else "no",
            each.revision,
            each.endpoint,
        )
        for each in servers
    )
    text = (
        table("NAME READY ROLLED_OUT REVISION ENDPOINT", rows)
        if servers
        else f"There is no server in {namespace}."
    )
    call.console.answer(asdict(servers[0]) if name else list(map(asdict, servers)), text)
    return DONE


def down(call: Call) -> int:
    def delete(session: Session, name: str, namespace: str) -> str:
        if not session.call(delete_server, RolloutRef(name, namespace)):
            raise _missing(name, namespace)
        return f"{name} is deleted, and its pods are gone."

    return call.for_each_name(delete)


def _missing(name: str, namespace: str) -> NotFound:
    return NotFound(f"There is no Deployment {namespace}/{name}.")
