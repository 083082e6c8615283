"""The fields of Kubernetes's objects, each with its type as the official client's models spell it."""

import functools
import re

# Besides str, int, bool and object, which is a number or a name.
LABELS, ANNOTATIONS, EXPANDED, QUANTITY = "Labels", "Annotations", "Expanded", "Quantity"
TEXTS = ("str", "datetime", EXPANDED, QUANTITY)

# JobSet 0.12, for which the client has no models.
JOBSET = {
    "JobSetSpec": {
        "coordinator": "JobSetCoordinator",
        "failurePolicy": "JobSetFailurePolicy",
        "managedBy": "str",
        "network": "JobSetNetwork",
        "replicatedJobs": "list[JobSetReplicatedJob]",
        "startupPolicy": "JobSetStartupPolicy",
        "successPolicy": "JobSetSuccessPolicy",
        "suspend": "bool",
        "ttlSecondsAfterFinished": "int",
        "volumeClaimPolicies": "list[JobSetClaimPolicy]",
    },
    "JobSetCoordinator": {"replicatedJob": "str", "jobIndex": "int", "podIndex": "int"},
    "JobSetFailurePolicy": {"maxRestarts": "int", "restartStrategy": "str", "rules": "list[JobSetRule]"},
    "JobSetRule": {
        "name": "str",
        "action": "str",
        "onJobFailureMessagePatterns": "list[str]",
        "onJobFailureReasons": "list[str]",
        "targetReplicatedJobs": "list[str]",
    },
    "JobSetNetwork": {"enableDNSHostnames": "bool", "publishNotReadyAddresses": "bool", "subdomain": "str"},
    "JobSetReplicatedJob": {
        "name": "str",
        "groupName": "str",
        "replicas": "int",
        "dependsOn": "list[JobSetDependency]",
        "template": "V1JobTemplateSpec",
    },
    "JobSetDependency": {"name": "str", "status": "str"},
    "JobSetStartupPolicy": {"startupPolicyOrder": "str"},
    "JobSetSuccessPolicy": {"operator": "str", "targetReplicatedJobs": "list[str]"},
    "JobSetClaimPolicy": {"templates": "list[V1PersistentVolumeClaim]", "retentionPolicy": "JobSetRetention"},
    "JobSetRetention": {"whenDeleted": "str"},
}
OURS = {
    "Metadata": {"labels": LABELS, "annotations": ANNOTATIONS},
    "PodConfig": {"metadata": "Metadata", "spec": "V1PodSpec"},
    "JobSetConfig": {"metadata": "Metadata", "spec": "JobSetSpec"},
}
# Where the models say only "text".
NARROWER = {
    "V1ObjectMeta": OURS["Metadata"],
    "V1PodSpec": {"nodeSelector": LABELS},
    "V1Container": {"command": f"list[{EXPANDED}]", "args": f"list[{EXPANDED}]"},
    "V1EnvVar": {"value": EXPANDED},
    "V1LabelSelector": {"matchLabels": LABELS},
    "V1EmptyDirVolumeSource": {"sizeLimit": QUANTITY},
    "V1ResourceRequirements": dict.fromkeys(("limits", "requests"), f"dict[str, {QUANTITY}]"),
}
# What merging, and our own reading of an object, depend on. The cluster checks the rest.
REQUIRED_IN_A_PATCH = {
    "V1Container": ("name",),
    "V1EnvVar": ("name",),
    "V1Volume": ("name",),
    "V1VolumeMount": ("mountPath",),
}
REQUIRED = REQUIRED_IN_A_PATCH | {
    "JobSetSpec": ("replicatedJobs",),
    "JobSetReplicatedJob": ("name", "template"),
    "JobSetDependency": ("name", "status"),
    "V1DeploymentSpec": ("selector", "template"),
    "V1JobTemplateSpec": ("spec",),
    "V1JobSpec": ("template",),
    "V1PodTemplateSpec": ("spec",),
    "V1PodSpec": ("containers",),
    "V1Container": ("name", "image"),
    "V1VolumeMount": ("name", "mountPath"),
}


@functools.cache
def fields_of(kind: str) -> dict[str, str]:
    if own := (JOBSET | OURS).get(kind):
        return own
    from kubernetes import client

    model = getattr(client, kind)
    return {model.attribute_map[name]: each for name, each in model.openapi_types.items()} | NARROWER.get(
        kind, {}
    )


@functools.cache
def split_kind(kind: str) -> tuple[str, str]:
    """("list", item), ("dict", value) or ("", kind). Releases of the client differ in case and brackets."""
    if kind in (LABELS, ANNOTATIONS):
        return "dict", "str"
    found = re.fullmatch(r"(list|dict)[\[(](?:str, )?(.+)[\])]", kind, re.I)
    return (found[1].lower(), found[2]) if found else ("", kind)
