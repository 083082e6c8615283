"""Find and delete the JobSets, Secrets and Services that ended tasks have left in a namespace."""

from collections import defaultdict
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.actions.dependents import find_unowned
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests import identity
from airflow_provider_konduktor._core.manifests.conventions import (
    Object,
    dependents,
    pending_service,
    staging_secret,
)


@dataclass
class JobResources:
    """The objects of one job. `unowned` has the kind and metadata of each that its JobSet does not own."""

    jobset: Object | None = None
    unowned: list[tuple[str, Object]] = field(default_factory=list)

    @property
    def origin(self) -> dict[str, str]:
        """Return the ids of the job's task instance, or {} if a hook launched the job."""
        annotations = self._metadata.get("annotations") or {}
        keys = identity.ORIGIN_KEYS & annotations.keys()
        return {key.removeprefix(identity.PREFIX): annotations[key] for key in keys}

    @property
    def is_detached(self) -> bool:
        """Return whether the job was launched with wait_for_completion=False."""
        return identity.DETACHED_LABEL in self._metadata["labels"]

    @property
    def is_live(self) -> bool:
        return self.jobset is not None and not JobState(self.jobset, ()).is_over

    @property
    def unowned_names(self) -> list[str]:
        return [f"{kind} {metadata['name']}" for kind, metadata in self.unowned]

    @property
    def _metadata(self) -> Object:
        return self.jobset["metadata"] if self.jobset else self.unowned[0][1]


async def find_job_resources(
    cluster: Cluster, namespace: str, installation: str
) -> tuple[list[JobResources], list[str]]:
    """Return this Airflow's jobs that have a live JobSet or an unowned object, and warnings for the log."""
    selector = f"{identity.INSTALLATION_LABEL}={identity.label_value(installation)},{identity.OWNER_LABEL}"
    jobs: defaultdict[str, JobResources] = defaultdict(JobResources)
    warnings = []
    # Services are listed before JobSets, so that a job created in between never seems to lack its JobSet.
    try:
        services, _ = await cluster.list("Service", namespace, selector, metadata_only=True)
    except ApiError as error:
        if error.status != 403:
            raise
        services = []
        warnings.append(f"Services cannot be listed, so Secrets that a crash left are not removed. {error}")
    for metadata in (service["metadata"] for service in services):
        if not metadata.get("ownerReferences"):
            owner = metadata["labels"][identity.OWNER_LABEL]
            jobs[owner].unowned += [*await _unowned_secrets(cluster, metadata, owner), ("Service", metadata)]
    for jobset in (await cluster.list("JobSet", namespace, selector))[0]:
        jobs[jobset["metadata"]["labels"][identity.OWNER_LABEL]].jobset = jobset
    return [job for job in jobs.values() if job.origin and (job.is_live or job.unowned)], warnings


async def _unowned_secrets(cluster: Cluster, service: Object, owner: str) -> list[tuple[str, Object]]:
    """Return a job's unowned Secrets, if `service` is the metadata of its `<job>-pending` Service."""
    job = service["name"].rpartition("-")[0]
    if service["name"] != pending_service(job):
        return []
    names = [*(name for kind, name in dependents(job) if kind == "Secret"), staging_secret(job)]
    refs = [JobRef(name, service["namespace"]) for name in names]
    found = [await find_unowned(cluster, "Secret", ref, owner) for ref in refs]
    return [("Secret", metadata) for metadata in found if metadata]


async def delete_orphans(cluster: Cluster, resources: JobResources) -> None:
    """Delete the job's JobSet unless it has ended, and delete its unowned objects."""
    if resources.jobset:
        await stop.delete_unless_over(cluster, JobRef.of(resources.jobset), resources.jobset)
    for kind, metadata in resources.unowned:
        await cluster.delete(kind, metadata["namespace"], metadata["name"], metadata["uid"], "Background")
