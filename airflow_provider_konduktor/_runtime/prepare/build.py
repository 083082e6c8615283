"""Build a plan's final objects for one cluster, and log the choices that were made."""

from dataclasses import replace
from functools import partial

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.logstore.fingerprints import store_fingerprints
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.inputs import ResolvedInputs
from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.manifests.servers.autoscalers import can_use_aibrix
from airflow_provider_konduktor._core.manifests.unsaved import refuse_named_outputs
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.plan.node_inventory import read_inventory
from airflow_provider_konduktor._core.serving.lookup import has_aibrix
from airflow_provider_konduktor._core.serving.request import DesiredObjects
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.prepare.inputs import resolve_inputs
from airflow_provider_konduktor.exceptions import SpecError


def objects_to_submit(
    session: Session, plan: Plan, identity: Identity, storage_conn_id: str | None, log: Logger
) -> list[Object]:
    inputs, inventory = _inputs_and_nodes(session, plan, identity, storage_conn_id, log)
    rendered = plan.render(identity, inputs, inventory)
    if isinstance(plan.loaded, LoadedTask):
        refuse_named_outputs(plan.loaded, rendered.objects[-1])
    if session.settings.log_store:
        session.call(store_fingerprints, identity.namespace, rendered.objects)
    log_notes(rendered, log)
    return rendered.objects


def objects_to_serve(
    session: Session, plan: Plan, identity: Identity, storage_conn_id: str | None, log: Logger
) -> DesiredObjects:
    inputs, inventory = _inputs_and_nodes(session, plan, identity, storage_conn_id, log)
    if isinstance(plan.loaded, LoadedTask) and can_use_aibrix(plan.loaded.task):
        inputs.has_aibrix = session.call(has_aibrix)
    log_notes(plan.render(identity, inputs, inventory), log)

    def objects(inventory: Inventory | None, prefix: str) -> list[Object]:
        return plan.render(replace(identity, name=prefix), inputs, inventory).objects

    return DesiredObjects(partial(objects, inventory), partial(objects, None), inputs.found)


def _inputs_and_nodes(
    session: Session, plan: Plan, identity: Identity, storage_conn_id: str | None, log: Logger
) -> tuple[ResolvedInputs, Inventory | None]:
    _check_context(session, plan, log)
    inputs = resolve_inputs(session, plan, identity.namespace, storage_conn_id, log)
    return inputs, session.call(read_inventory) if plan.needs_nodes else None


def log_notes(rendered: RenderedObjects, log: Logger) -> None:
    for warning in rendered.warnings:
        log.warning("%s", warning)
    for note in rendered.notes:
        log.info("%s", note)


def _check_context(session: Session, plan: Plan, log: Logger) -> None:
    """Check the kubeconfig's context against `kubernetes.allowed_contexts`.

    Konduktor would switch to an allowed context. We cannot, because the triggerer may have another
    configuration.
    """
    allowed, access = plan.layers.last("allowed_contexts"), session.settings.access
    context = session.call(Client.context) if allowed else None
    if context is None or context in allowed:
        return
    if not (access.context or access.kube_config):
        raise SpecError(
            f"kubernetes.allowed_contexts has {', '.join(allowed)}, and the kubeconfig's current context is "
            f"{context}. Name the one to use as the connection's cluster_context."
        )
    log.warning("kubernetes.allowed_contexts is ignored: the connection chooses the context %s.", context)
