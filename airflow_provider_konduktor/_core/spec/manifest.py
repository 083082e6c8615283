"""A team's own JobSet manifest."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from airflow_provider_konduktor._core.spec.config import SHORT_TTL, TTL_SECONDS
from airflow_provider_konduktor._core.spec.fields import Variables
from airflow_provider_konduktor._core.spec.object_validation import shaped, unknown_fields
from airflow_provider_konduktor._core.spec.patches import checked_time_limit
from airflow_provider_konduktor._core.spec.sections import Problems, Remark, Section
from airflow_provider_konduktor._core.spec.task import MAX_NODES
from airflow_provider_konduktor._core.spec.tree import KeyPath, dig

JOBSET_API = "jobset.x-k8s.io/v1alpha2"
TTL = "ttlSecondsAfterFinished"
# A letter, a hyphen and our suffix.
SHORTEST_NAME = 12
# A number, or what a shell, Kubernetes or Python would put one in for.
INDEX = r"(?:\d+|\$\w+|\$\(\w+\)|\$?\{[\w.,]{0,40}\}|%[ds])"
NAME_LABEL = "jobset.sigs.k8s.io/jobset-name"


def _api_version(value: object) -> str:
    if value != JOBSET_API:
        raise ValueError(f'is "{value}". Give {JOBSET_API}')
    return JOBSET_API


def _metadata(value: object) -> dict[str, Any]:
    metadata: dict[str, Any] = shaped(value, "V1ObjectMeta")
    return checked_time_limit(metadata)


def containers(spec: dict[str, Any]) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Every container of a JobSet's spec, with its path."""
    for index, job in enumerate(spec["replicatedJobs"]):
        for kind in ("initContainers", "containers"):
            path = ("template", "spec", "template", "spec", kind)
            for number, container in enumerate(dig(job, *path) or ()):
                yield ("spec", "replicatedJobs", index, *path, number), container


def _texts(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        # A selector's expression holds its label as a value.
        if dig(value, "key") == NAME_LABEL:
            yield from (((*path, NAME_LABEL), each) for each in dig(value, "values") or ())
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(each, (*path, key))


class Manifest(Section):
    """`envs` is no field of a JobSet. It is where the operator's go."""

    api_version: Annotated[str, BeforeValidator(_api_version)] = Field(alias="apiVersion")
    kind: str
    metadata: Annotated[dict[str, Any], BeforeValidator(_metadata)] = {}
    spec: Annotated[dict[str, Any], BeforeValidator(lambda value: shaped(value, "JobSetSpec"))]
    envs: Variables = {}
    # What `kubectl get` prints has one.
    status: Any = None

    @property
    def host_names(self) -> re.Pattern[str]:
        """Finds a pod's host name as it would be under the manifest's own name. Group 2 is what stays."""
        subdomain = re.escape(dig(self.spec, "network", "subdomain") or "") or self._name
        return re.compile(rf"((?<![\w-]){self._name})?(-{self._jobs}-{INDEX}-{INDEX}\.){subdomain}(?![\w-])")

    @property
    def _name(self) -> str:
        return re.escape(self.metadata.get("name") or "\0")

    @property
    def _jobs(self) -> str:
        return f"(?:{'|'.join(re.escape(job['name']) for job in self.spec['replicatedJobs'])})"

    @property
    def longest_name(self) -> int:
        """What JobSet's webhook allows, since it builds the names of Jobs, pods and claims from it."""
        limits = [63]
        for job in self.spec["replicatedJobs"]:
            pods = dig(job, "template", "spec", "completions") or dig(job, "template", "spec", "parallelism")
            limits.append(54 - len(f"{job['name']}{job.get('replicas', 1) - 1}{(pods or 1) - 1}"))
        if lead := self.spec.get("coordinator"):
            rest = f"{lead.get('replicatedJob')}{lead.get('jobIndex', 0)}{lead.get('podIndex', 0)}"
            limits.append((59 - len(rest)) // 2)
        for policy in self.spec.get("volumeClaimPolicies", ()):
            limits += [62 - len(dig(each, "metadata", "name") or "") for each in policy.get("templates", ())]
        return min(limits)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        Problems.raise_any(self._problems())
        return self

    def _problems(self) -> Iterator[Remark]:
        jobs, size = ("spec", "replicatedJobs"), 0
        for job in self.spec["replicatedJobs"]:
            size += job.get("replicas", 1) * job["template"]["spec"].get("parallelism", 1)
        if size > MAX_NODES:
            yield jobs, f"runs {size:,} pods at once, and the limit is {MAX_NODES:,}."
        if (excess := SHORTEST_NAME - self.longest_name) > 0:
            yield jobs, f"has a name that leaves no room for the JobSet's. Shorten it by {excess} or more."
        hosts = self.host_names
        for path, container in containers(self.spec):
            for key in ("command", "args"):
                if found := hosts.search("\n".join(container.get(key, ()))):
                    yield (
                        (*path, key),
                        f"has the host name {found[0]}, but each run's JobSet gets a name of its own. Move "
                        "it to a variable under env, where it is kept right, and write $(THAT_NAME) here.",
                    )

    def _stale_names(self) -> Iterator[KeyPath]:
        hosts, pods = self.host_names, re.compile(rf"(?<![\w-]){self._name}-{self._jobs}-{INDEX}")
        own = (self.metadata.get("name"), dig(self.spec, "network", "subdomain"))
        for path, text in _texts(
            {"spec": {"replicatedJobs": self.spec["replicatedJobs"]}, "envs": self.envs}, ()
        ):
            left = hosts.sub("", text) if path[-3:-2] == ("env",) else text
            if (
                pods.search(left)
                or hosts.search(left)
                or (path[-1] in ("subdomain", NAME_LABEL) and text in own)
            ):
                yield path

    def remarks(self) -> Iterator[Remark]:
        yield from ((("spec", *path), text) for path, text in unknown_fields(self.spec, "JobSetSpec"))
        for path in self._stale_names():
            yield (
                path,
                "holds the manifest's own name, but each run's JobSet gets a new one. See docs/manifests.md.",
            )
        if self.spec.get(TTL, TTL_SECONDS) < TTL_SECONDS:
            yield ("spec", TTL), SHORT_TTL
        if dig(self.spec, "network", "subdomain") not in (None, self.metadata.get("name")):
            yield (
                ("spec", "network", "subdomain"),
                "is replaced by the JobSet's own name: runs that shared one could not find their pods.",
            )
        for index, job in enumerate(self.spec["replicatedJobs"]):
            if TTL in job["template"]["spec"]:
                yield (
                    ("spec", "replicatedJobs", index, "template", "spec", TTL),
                    "is ignored: the JobSet would run a Job again that had gone. They go together.",
                )
