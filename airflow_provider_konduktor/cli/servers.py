"""Run the commands under `serve`."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.plan.server import rollout_id
from airflow_provider_konduktor._core.serving import rollback
from airflow_provider_konduktor._core.serving.history import RolloutPolicy
from airflow_provider_konduktor._core.serving.lookup import list_servers, read_summary
from airflow_provider_konduktor._core.serving.monitor import RolloutMonitorOptions
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary, RolloutRef
from airflow_provider_konduktor._core.serving.request import StartStatus
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.reporting import event_logger
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import SUCCESS, Command

# This is the operators' default.
STARTUP_TIMEOUT = 3600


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


def history(command: Command) -> int:
    name = command.args.server
    with command.clusters() as (_, namespace):
        versions = command.hook.list_versions(name, namespace=namespace)
        if not (versions or command.hook.get_deployment(name, namespace=namespace)):
            raise _not_found(name, namespace)
    rows = []
    for each in versions:
        at = each.released_at and f"{datetime.fromtimestamp(each.released_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
        metadata = json.dumps(each.metadata, ensure_ascii=False) if each.metadata else None
        rows.append((each.revision, each.state, at, each.dag_id, each.run_id, metadata))
    text = table("REVISION STATE RELEASED DAG RUN METADATA", rows) if rows else f"{name} keeps no version."
    listed = [{key: value for key, value in asdict(each).items() if key != "envs"} for each in versions]
    command.console.print_result(listed, text)
    return SUCCESS


def roll_back(command: Command) -> int:
    args, console = command.args, command.console
    with command.clusters() as (clusters, namespace):
        place = places.locate(clusters, places.DEPLOYMENT, JobRef(args.server, namespace))
        session, server, token = clusters.session(place.connection), place.rollout_ref, new_token()
        choice = session.call(rollback.choose, server, rollback.Scope()) if args.to is None else None
        policy = RolloutPolicy(timeout=STARTUP_TIMEOUT, by="`airflow konduktor serve rollback`")

        def follow(ref: RolloutRef, is_own: bool) -> None:
            options = RolloutMonitorOptions(is_own, until_gone=ref.rollout is None)
            outcome = session.follow_rollout(ref, options, event_logger(console))
            if outcome and outcome.failure and (is_own or outcome.failure.is_wait_error):
                raise outcome.failure.error()

        while True:
            result = session.call(rollback.start_rollback, server, token, policy, choice, args.to)
            console.info("%s", result.note)
            if not result.wait_for:
                break
            follow(result.wait_for, is_own=False)
        if result.status is StartStatus.STARTED:
            follow(replace(server, rollout=rollout_id(token)), is_own=True)
        if not (summary := session.call(read_summary, server)):
            raise _not_found(server.name, server.namespace)
    ready = f"{summary.ready_replicas} of {summary.replicas} pods are ready"
    console.print_result(asdict(summary), f"{summary.name} is at revision {summary.revision}, and {ready}.")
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
