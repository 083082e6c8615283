"""What one Airflow's tasks have in a namespace, and which of it a task that has ended must not leave."""

from collections import defaultdict
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.jobs.actions import stop
from airflow_provider_konduktor._core.jobs.actions.dependents import find_unowned
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests import identity
from airflow_provider_konduktor._core.manifests.conventions import Object, dependents, pending_service


@dataclass
class JobResources:
    """The objects of one job. `unowned` has the kind and metadata of each that its JobSet does not own."""

    jobset: Object | None = None
    unowned: list[tuple[str, Object]] = field(default_factory=list)

    @property
    def origin(self) -> dict[str, str]:
        """The ids of its task instance. Empty for a job that a hook launched."""
        annotations = self._metadata.get("annotations") or {}
        keys = ("dag-id", "task-id", "run-id", "map-index")
        return {
            key: annotations[identity.PREFIX + key] for key in keys if identity.PREFIX + key in annotations
        }

    @property
    def is_detached(self) -> bool:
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
    """Those with a live JobSet or a loose object, and why any could not be looked for."""
    selector = f"{identity.INSTALLATION_LABEL}={identity.label_value(installation)},{identity.OWNER_LABEL}"
    found: defaultdict[str, JobResources] = defaultdict(JobResources)
    refusals: list[str] = []
    # Before the JobSets, so that a job made meanwhile never seems to have lost its own.
    try:
        services, _ = await cluster.list("Service", namespace, selector, metadata_only=True)
    except ApiError as error:
        if error.status != 403:
            raise
        services = []
        refusals.append(f"Services cannot be listed, so what a crash left with no owner stays. {error}")
    for metadata in (each["metadata"] for each in services if not each["metadata"].get("ownerReferences")):
        owner = metadata["labels"][identity.OWNER_LABEL]
        found[owner].unowned += [*await _secrets_behind(cluster, metadata, owner), ("Service", metadata)]
    for jobset in (await cluster.list("JobSet", namespace, selector))[0]:
        found[jobset["metadata"]["labels"][identity.OWNER_LABEL]].jobset = jobset
    return [each for each in found.values() if each.origin and (each.is_live or each.unowned)], refusals


async def _secrets_behind(cluster: Cluster, service: Object, owner: str) -> list[tuple[str, Object]]:
    """The loose ones of the job that this Service marks as pending, if it does."""
    job = service["name"].rpartition("-")[0]
    if service["name"] != pending_service(job):
        return []
    names = [name for kind, name in dependents(job) if kind == "Secret"]
    found = [
        await find_unowned(cluster, "Secret", JobRef(name, service["namespace"]), owner) for name in names
    ]
    return [("Secret", metadata) for metadata in found if metadata]


async def delete_orphans(cluster: Cluster, resources: JobResources) -> None:
    await stop.delete_unless_over(cluster, resources.jobset)
    for kind, metadata in resources.unowned:
        await cluster.delete(kind, metadata["namespace"], metadata["name"], metadata["uid"], "Background")
