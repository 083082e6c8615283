"""The last step before a launch: fit a plan to the cluster, and tell the log what was chosen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.hooks.session import Session
from airflow_provider_konduktor.hooks.supplying import gather
from airflow_provider_konduktor.jobs.plan import Plan
from airflow_provider_konduktor.jobs.survey import survey
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import Identity

if TYPE_CHECKING:
    from airflow.sdk.types import Logger


def objects_to_submit(
    session: Session, plan: Plan, identity: Identity, storage_conn_id: str | None, log: Logger
) -> list[Object]:
    _check_context(session, plan, log)
    supplies = gather(session, plan, identity.namespace, storage_conn_id, log)
    draft = plan.draft(identity, supplies, session.call(survey) if plan.needs_nodes else None)
    for warning in draft.warnings:
        log.warning("%s", warning)
    for note in draft.notes:
        log.info("%s", note)
    return draft.objects


def _check_context(session: Session, plan: Plan, log: Logger) -> None:
    """Konduktor would switch to the allowed one. A triggerer may have another config, so we cannot."""
    allowed, access = plan.layers.last("allowed_contexts"), session.settings.access
    if not allowed or (context := session.call(Client.context)) in (None, *allowed):
        return
    if not (access.context or access.kube_config):
        raise SpecError(
            f"kubernetes.allowed_contexts has {', '.join(allowed)}, and the kubeconfig's current context is "
            f"{context}. Name the one to use as the connection's cluster_context."
        )
    log.warning("kubernetes.allowed_contexts is ignored: the connection chooses the context %s.", context)
