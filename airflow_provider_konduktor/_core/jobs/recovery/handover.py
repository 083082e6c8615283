"""Carry a job's counts and limits over to a JobSet that was rendered for another entry of its resources."""

from dataclasses import dataclass

from airflow_provider_konduktor._core.jobs.recovery.renaming import rename_replicated_job
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.manifests import conventions, identity
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.files import COMMIT

ANNOTATIONS = (identity.PREDECESSORS_ANNOTATION, identity.RECORD_ANNOTATION, identity.OUTPUT_ANNOTATION)
VARIABLES = (
    *(conventions.FIRST_ATTEMPT, conventions.LAST_ATTEMPT, "_KONDUKTOR_REPLACEMENTS", "_KONDUKTOR_ITEMS"),
    *("KONDUKTOR_OUTPUT_URI", "_KONDUKTOR_OUTPUTS", COMMIT),
)


@dataclass(frozen=True)
class Handover:
    """What makes a new JobSet the same job. It is stored in the task's record while the job changes cluster.

    It holds none of the task's own values.
    """

    uid: str
    annotations: dict[str, str]
    variables: dict[str, str]
    max_restarts: int
    completions: int

    @classmethod
    def of(cls, successor: Object) -> "Handover":
        """Take it from the JobSet that would come next if the entry stayed the same."""
        metadata, spec = successor["metadata"], successor["spec"]
        return cls(
            metadata["labels"][identity.JOB_UID_LABEL],
            {key: text for key, text in metadata["annotations"].items() if key in ANNOTATIONS},
            {name: value for name, value in conventions.variables(successor) if name in VARIABLES},
            spec["failurePolicy"].get("maxRestarts", 0),
            spec["replicatedJobs"][0]["template"]["spec"]["completions"],
        )

    @property
    def predecessors(self) -> Predecessors:
        found = Predecessors.of({"metadata": {"annotations": self.annotations}})
        assert found
        return found

    @property
    def entries(self) -> Entries:
        found = self.predecessors.replacement.entries
        assert found
        return found

    def apply(self, jobset: Object) -> None:
        earlier, spec = self.predecessors, jobset["spec"]
        jobset["metadata"]["annotations"] |= self.annotations
        jobset["metadata"]["labels"][identity.JOB_UID_LABEL] = self.uid
        labels = {identity.JOB_UID_LABEL: self.uid, identity.REPLACEMENTS_LABEL: str(earlier.count)}
        conventions.pod_templates(jobset)[0]["metadata"]["labels"] |= labels
        for entry in conventions.env_entries(jobset):
            if entry["name"] in self.variables:
                entry["value"] = self.variables[entry["name"]]
        spec["failurePolicy"]["maxRestarts"] = self.max_restarts
        if earlier.queue:
            spec["replicatedJobs"][0]["template"]["spec"]["completions"] = self.completions
            rename_replicated_job(jobset, spec["replicatedJobs"][0]["name"], earlier.count)
        _rename_claims(jobset, earlier.count)


def _rename_claims(jobset: Object, number: int) -> None:
    """Give the JobSet's own claims new names, since those of the last JobSet may not be gone yet."""
    containers = conventions.containers(conventions.pod_specs(jobset)[0])
    mounts = [mount for container in containers for mount in container.get("volumeMounts", ())]
    for policy in jobset["spec"].get("volumeClaimPolicies", ()):
        for claim in (template["metadata"] for template in policy["templates"]):
            for named in [claim, *(mount for mount in mounts if mount["name"] == claim["name"])]:
                named["name"] += f"-r{number}"
