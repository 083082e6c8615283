"""Keep every old pod of a manifest that has no strategy, until a new pod has passed its watch.

Kubernetes's default strategy stops a quarter of the old pods at once. It also works in a full cluster, so the
Deployment gets it back if there is no room for a new pod, and in any case after the rollout.
"""

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import TEMPORARY_STRATEGY_ANNOTATION
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.servers.deployment import STRATEGIES
from airflow_provider_konduktor._core.serving import dependents
from airflow_provider_konduktor._core.serving.state import DeploymentState, snapshot
from airflow_provider_konduktor._core.serving.store import reread_deployment
from airflow_provider_konduktor._core.spec.tree import dig

DEFAULT_STRATEGY = {"maxSurge": "25%", "maxUnavailable": "25%"}


def has_no_strategy(spec: Object) -> bool:
    return dig(spec, "strategy", "type") != "Recreate" and not dig(spec, "strategy", "rollingUpdate")


def add(deployment: Object) -> Object:
    return _with_strategy(deployment, STRATEGIES["surge"], "true")


def is_set(state: DeploymentState) -> bool:
    return bool(dig(state.deployment, "metadata", "annotations", TEMPORARY_STRATEGY_ANNOTATION))


async def remove(client: Client, state: DeploymentState) -> None:
    live = await reread_deployment(client, state)
    # This is an apply, because the fields of a patch would outlive it and conflict with a later Recreate.
    await dependents.apply_over(client, _with_strategy(snapshot(live), DEFAULT_STRATEGY, None), live)


def _with_strategy(deployment: Object, rolling_update: object, annotation: str | None) -> Object:
    metadata = {"annotations": {TEMPORARY_STRATEGY_ANNOTATION: annotation}}
    return merged(deployment, {"metadata": metadata, "spec": {"strategy": {"rollingUpdate": rolling_update}}})
