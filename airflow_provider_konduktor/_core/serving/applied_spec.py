"""Turn a version's Deployment into the one to apply over the live Deployment."""

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.servers.deployment import MIN_REPLICAS_LABEL
from airflow_provider_konduktor._core.serving import temporary_strategy
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.request import RolloutRequest
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig

# The rollout raises these fields, and the promotion sets them back. The values are Kubernetes's defaults.
WATCH_FIELDS = {"minReadySeconds": 0, "progressDeadlineSeconds": 600}
MAX_INT32 = 2**31 - 1


def after_watch(deployment: Object) -> dict[str, int]:
    return {key: deployment["spec"].get(key, default) for key, default in WATCH_FIELDS.items()}


def is_tried_at_zero(deployment: Object, live: Object, request: RolloutRequest) -> bool:
    """Return whether an autoscaler has the server at 0, so that the rollout has to start a pod to test."""
    return request.is_followed and "replicas" not in deployment["spec"] and not live["spec"]["replicas"]


def adapt_to_live(
    deployment: Object, live: Object, history: RolloutHistory, request: RolloutRequest
) -> Object:
    """Return `deployment` with the history, and with the live replica count and selector where needed.

    The apply is made under the resourceVersion of `live`, so the copied count cannot be stale.
    """
    patch = _defaulted_fields(deployment["spec"]) | after_watch(deployment)
    rollout = history.in_progress
    if rollout and (extra := rollout.terms.watch_seconds - patch["minReadySeconds"]) > 0:
        # Kubernetes itself then keeps each old pod until a new one has stayed ready, even if Airflow is down.
        patch |= {key: min(patch[key] + extra, MAX_INT32) for key in WATCH_FIELDS}
    if "replicas" not in deployment["spec"]:
        patch["replicas"] = live["spec"]["replicas"]
        # An HPA never scales up from 0, so a placeholder or a server with our autoscaler gets its minimum.
        if not patch["replicas"] and (DeploymentState(live).history.claimed_by or history.has_autoscaler):
            patch["replicas"] = max(int(deployment["metadata"]["labels"].get(MIN_REPLICAS_LABEL, 1)), 1)
        elif rollout and is_tried_at_zero(deployment, live, request):
            patch["replicas"] = 1
    if request.keeps_selector:
        selector = live["spec"]["selector"]
        patch = merged(patch, {"template": {"metadata": {"labels": selector.get("matchLabels", {})}}})
        deployment = deployment | {"spec": deployment["spec"] | {"selector": selector}}
    adapted = merged(deployment, {"metadata": {"annotations": history.annotation}, "spec": patch})
    # Only a monitor can undo the temporary strategy in a full cluster.
    is_watched = rollout and rollout.terms.watch_seconds and request.is_followed
    if is_watched and live["spec"]["replicas"] and temporary_strategy.has_no_strategy(deployment["spec"]):
        return temporary_strategy.add(adapted)
    return adapted


def _defaulted_fields(spec: Object) -> Object:
    """Return a patch that sets two fields which the API server would otherwise fill in.

    An apply removes only the fields that we wrote. If the server wrote these, they would outlive the spec
    that caused them, and would keep the old service account or conflict with the strategy Recreate.
    """
    patch: Object = {}
    if account := dig(spec, "template", "spec", "serviceAccountName"):
        patch["template"] = {"spec": {"serviceAccount": account}}
    if temporary_strategy.has_no_strategy(spec):
        patch["strategy"] = {"rollingUpdate": {"maxSurge": "25%"}}
    return patch
