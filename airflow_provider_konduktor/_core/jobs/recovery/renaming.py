"""Rename a replicated job whose old Jobs cannot be deleted.

When a JobSet restarts or fails, its controller deletes its Jobs in the foreground. A Job that has a pod on a
dead node then stays, and keeps its name from the next JobSet. Airflow's Role cannot remove it.
"""

import json
import re

from airflow_provider_konduktor._core.jobs.status.ranks import groups_of
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object

MAX_POD_NAME = 63


def rename_replicated_job(jobset: Object, old: str, number: int) -> None:
    """Give the replicated job a name that ends with `-r<number>`, wherever the manifest refers to it."""
    spec, group = jobset["spec"], groups_of(jobset)[old]
    suffix = f"-r{number}"
    longest_pod = f"{jobset['metadata']['name']}-{suffix}-{group.replicas - 1}-{group.pods_per_job - 1}-abcde"
    new = re.sub(r"-r\d+$", "", old)[: max(MAX_POD_NAME - len(longest_pod), 1)].rstrip("-") + suffix
    for entry in spec["replicatedJobs"]:
        for named in (entry, *entry.get("dependsOn", ())):
            named["name"] = new if named["name"] == old else named["name"]
    for policy in (spec.get("successPolicy", {}), *spec.get("failurePolicy", {}).get("rules", ())):
        if targets := policy.get("targetReplicatedJobs"):
            policy["targetReplicatedJobs"] = [new if name == old else name for name in targets]
    if spec.get("coordinator", {}).get("replicatedJob") == old:
        spec["coordinator"]["replicatedJob"] = new
    # A pod's host name is <JobSet>-<replicated job>-<Job's index>-<pod's index>. The JobSet's name and the
    # indexes may be variables.
    host = re.compile(rf"((?:{jobset['metadata']['name']}|[)}}]|\$\w+)-){re.escape(old)}(?=-[\d$])")
    for container in (each for pod in conventions.pod_specs(jobset) for each in conventions.containers(pod)):
        for key in container.keys() & {"command", "args", "env"}:
            container[key] = json.loads(host.sub(rf"\g<1>{new}", json.dumps(container[key])))
