"""A team's own JobSet manifest."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from airflow_provider_konduktor.spec.config import SHORT_TTL, TTL_SECONDS
from airflow_provider_konduktor.spec.fields import Variables, time_limit_label
from airflow_provider_konduktor.spec.sections import Problems, Remark, Section
from airflow_provider_konduktor.spec.shaping import shaped, unknown_fields
from airflow_provider_konduktor.spec.task import MAX_NODES
from airflow_provider_konduktor.spec.tree import KeyPath, dig

JOBSET_API = "jobset.x-k8s.io/v1alpha2"
TTL = "ttlSecondsAfterFinished"
# A letter, a hyphen and our suffix.
SHORTEST_NAME = 12


def _api_version(value: object) -> str:
    if value != JOBSET_API:
        raise ValueError(f'is "{value}". Give {JOBSET_API}')
    return JOBSET_API


def _metadata(value: object) -> dict[str, Any]:
    metadata: dict[str, Any] = shaped(value, "V1ObjectMeta")
    labels = metadata.get("labels", {})
    return metadata | {"labels": labels | time_limit_label(metadata.get("annotations", {}) | labels)}


def containers(spec: dict[str, Any]) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Every container of a JobSet's spec, with its path."""
    for index, job in enumerate(spec["replicatedJobs"]):
        for kind in ("initContainers", "containers"):
            path = ("template", "spec", "template", "spec", kind)
            for number, container in enumerate(dig(job, *path) or ()):
                yield ("spec", "replicatedJobs", index, *path, number), container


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
        name = re.escape(self.metadata.get("name", "\0"))
        jobs = "|".join(re.escape(job["name"]) for job in self.spec["replicatedJobs"])
        subdomain = re.escape(dig(self.spec, "network", "subdomain") or "") or name
        return re.compile(rf"((?<![\w-]){name})?(-(?:{jobs})-[^\s.,]{{1,99}}\.){subdomain}(?![\w-])")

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

    def remarks(self) -> Iterator[Remark]:
        yield from ((("spec", *path), text) for path, text in unknown_fields(self.spec, "JobSetSpec"))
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
