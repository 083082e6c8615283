"""A team's own JobSet, with as little added as it takes to be one task's job."""

import copy
import re
from collections.abc import Mapping

from airflow_provider_konduktor._core.manifests import metadata
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.variables import add_first
from airflow_provider_konduktor._core.spec.fields import TIME_LIMIT_LABEL
from airflow_provider_konduktor._core.spec.load import LoadedManifest
from airflow_provider_konduktor._core.spec.manifest import JOBSET_API, TTL, containers


def own_jobset(loaded: LoadedManifest, identity: Identity, secrets: Mapping[str, object]) -> Object:
    manifest, name = loaded.manifest, identity.name
    spec = copy.deepcopy(manifest.spec)
    given = {key: manifest.metadata.get(key, {}) for key in metadata.EMPTY}
    about = metadata.for_jobset(loaded.layers, given)
    about["labels"] = metadata.konduktor_labels(name, None) | about["labels"] | {"trainy.ai/job-name": name}
    about["annotations"].pop(metadata.LAST_APPLIED, None)
    spec[TTL] = loaded.layers.ttl(spec.get(TTL, 0))
    spec.get("network", {}).pop("subdomain", None)
    for entry in spec["replicatedJobs"]:
        job = entry["template"]["spec"]
        job.pop(TTL, None)
        if limit := about["labels"].get(TIME_LIMIT_LABEL):
            job["activeDeadlineSeconds"] = min(int(limit), job.get("activeDeadlineSeconds", int(limit)))
        on_pods = job["template"].setdefault("metadata", {})
        on_pods["labels"] = metadata.without_ours(on_pods.get("labels", {})) | identity.labels

    def renamed(host: re.Match[str]) -> str:
        return f"{name if host[1] else ''}{host[2]}{name}"

    hosts, added = manifest.host_names, {**manifest.envs, **secrets}
    for _, container in containers(spec):
        for each in container.get("env", ()):
            if "value" in each:
                each["value"] = hosts.sub(renamed, each["value"])
        if added:
            add_first(container, added)
    about = metadata.signed(about, identity, name)
    return {"apiVersion": JOBSET_API, "kind": "JobSet", "metadata": about, "spec": spec}
