"""This module renders what keeps a server up when a node is drained or lost."""

from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import GENERATED_ANNOTATION
from airflow_provider_konduktor._core.spec.deployment import BUDGET, KINDS
from airflow_provider_konduktor._core.spec.tree import dig


def disruption_budget(name: str, selector: Object) -> Object:
    # Kubernetes rounds the share up, so the budget never blocks the drain of a server's only pod.
    spec = {"selector": selector, "maxUnavailable": "25%", "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    metadata = {"name": f"{name}-pdb", "labels": {}, "annotations": {GENERATED_ANNOTATION: "true"}}
    return {"apiVersion": KINDS[BUDGET][0], "kind": BUDGET, "metadata": metadata, "spec": spec}


def spread_over_nodes(pod: Object, selector: Object) -> None:
    """Make the scheduler prefer a node with no pod of this version, unless the user has a rule for that.

    A single replica gets the rule too, so that a change of the count restarts no pod. The rule names no zone,
    because the scheduler would then ignore it on every node that lacks the zone's label.
    """
    if "topologySpreadConstraints" in pod or dig(pod, "affinity", "podAntiAffinity"):
        return
    pod["topologySpreadConstraints"] = [
        {
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": selector,
            "matchLabelKeys": ["pod-template-hash"],
        }
    ]
