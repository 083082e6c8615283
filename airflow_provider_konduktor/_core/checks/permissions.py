"""Ask the API server about each right in the roles that ship with the provider."""

import asyncio
import shlex
from collections import defaultdict
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

import yaml

from airflow_provider_konduktor._core.checks.check import FAILED, OFF, OK, WARNING, Check
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import label_value

KUEUE = "kueue.x-k8s.io"
JOBS = "jobs"
# By file: the check's name, and what the role is for.
ROLES = {
    JOBS: ("may-run-jobs", "run jobs"),
    "serving": ("may-serve", "serve models"),
    "cluster-placement": ("may-list-nodes", "choose GPU nodes by their real labels"),
    "cluster-usage": ("may-count-free-gpus", "tell how many GPUs are free"),
    "probes": ("may-run-probes", "run Jobs that look at nodes"),
    "cluster-nodes": ("may-change-nodes", "label and taint nodes"),
}


class Right(NamedTuple):
    group: str
    resource: str
    name: str
    verb: str


class AccessReviewer(NamedTuple):
    """`user` is None where the server does not say."""

    namespace: str
    user: str | None

    def remedy(self, file: str) -> str:
        role = _role(file)
        kind, name = role["kind"].lower(), role["metadata"]["name"]
        kubectl = "kubectl" + f" -n {shlex.quote(self.namespace)}" * (kind == "role")
        # Another user may have a binding of the role already.
        binding = f"{name}-{label_value(self.user or 'airflow').lower()}"
        return (
            f"As an admin: {kubectl} apply -f {shlex.quote(str(_path(file)))} && "
            f"{kubectl} create {kind}binding {binding} "
            f"--{kind}={name} --user={shlex.quote(self.user) if self.user else '<this user>'}"
        )


async def check_roles(client: Client, asker: AccessReviewer, queued: bool) -> list[Check]:
    return [await _check_role(client, asker, file, queued) for file in ROLES]


async def _check_role(client: Client, asker: AccessReviewer, file: str, queued: bool) -> Check:
    role, (name, purpose) = _role(file), ROLES[file]
    rights = [
        Right(group, resource, each, verb)
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for each in rule.get("resourceNames", [""])
        for verb in rule["verbs"]
    ]
    namespace = asker.namespace if role["kind"] == "Role" else ""
    answers = await asyncio.gather(*(_may(client, namespace, right) for right in rights))
    if not (lacking := [right for right, allowed in zip(rights, answers, strict=True) if not allowed]):
        return Check(name, OK, f"It may {purpose}.")
    verbs = defaultdict(list)
    for right in lacking:
        verbs[right.resource].append(right.verb)
    listed = "; ".join(f"{', '.join(each)} {resource}" for resource, each in verbs.items())
    status = FAILED if file == JOBS else OFF
    if file == JOBS and not queued and all(right.group == KUEUE for right in lacking):
        status, purpose = WARNING, "follow a job through a Kueue queue"
    return Check(name, status, f"To {purpose}, it lacks the right to {listed}.", asker.remedy(file))


async def _may(client: Client, namespace: str, right: Right) -> bool:
    """One at a time, since a cloud's own authorizer cannot list what it allows."""
    resource, _, part = right.resource.partition("/")
    asked = right._asdict() | {"namespace": namespace, "resource": resource, "subresource": part}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    answer = await client.request("POST", path, {"spec": {"resourceAttributes": asked}})
    return bool(answer["status"]["allowed"])


def _path(file: str) -> Traversable:
    return files("airflow_provider_konduktor") / "rbac" / f"{file}.yaml"


def _role(file: str) -> Object:
    role: Object = yaml.safe_load(_path(file).read_text())
    return role
