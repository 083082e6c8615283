"""Try each part of the cluster that a job depends on. Nothing here changes it."""

from collections.abc import Sequence
from contextlib import suppress

from airflow_provider_konduktor._core.checks.check import FAILED, OFF, OK, WARNING, Check
from airflow_provider_konduktor._core.checks.permissions import AccessReviewer
from airflow_provider_konduktor._core.kube.client import ROOTS, STRICT, Client
from airflow_provider_konduktor._core.kube.errors import JOBSET_REMEDY, NO_JOBSET_API, ApiError
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.logstore.endpoint import StoreEndpoint
from airflow_provider_konduktor._core.logstore.kinds import store_at
from airflow_provider_konduktor._core.logstore.store import Query, Span
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_API, Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import Format
from airflow_provider_konduktor._core.nodes.gpu_capacity import UNLABELLED, count_gpus
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

SEE_THE_CONTROLLER = "See why it is down: kubectl -n jobset-system describe pods"


async def reach(client: Client, namespace: str) -> tuple[Check, AccessReviewer]:
    """Raises ClusterError."""
    version, user = await client.request("GET", "/version"), None
    if not (isinstance(version, dict) and "gitVersion" in version):
        raise ClusterError("The server at that address does not answer as Kubernetes does.")
    await client.request("GET", "/api")  # Anyone may read the version.
    with suppress(ApiError):
        review = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        user = dig(review, "status", "userInfo", "username")
    who = f" as {user}" if user else ""
    told = f"Reached Kubernetes {version['gitVersion']}{who}, for the namespace {namespace}."
    return Check("server", OK, told), AccessReviewer(namespace, user)


async def check_api(client: Client) -> Check:
    try:
        await client.request("GET", ROOTS["JobSet"])
    except ClusterError as error:
        if str(error) != NO_JOBSET_API:
            raise
        return Check("jobset-api", FAILED, f"The cluster does not serve {JOBSET_API}.", JOBSET_REMEDY)
    return Check("jobset-api", OK, f"The cluster serves {JOBSET_API}.")


async def check_controller(client: Client, jobset: Object) -> Check:
    """By a dry run. The controller's own process serves the webhook that fills in a JobSet's defaults."""
    name, path = "jobset-controller", await client.path("JobSet", jobset["metadata"]["namespace"])
    try:
        made = await client.request("POST", path, jobset, STRICT | {"dryRun": "All"})
    except ApiError as error:
        if "failed calling webhook" in str(error):
            own = "jobset-webhook" in str(error) or "jobset-x-k8s-io" in str(error)
            remedy = (
                SEE_THE_CONTROLLER if own and "kueue" not in str(error) else "Mend that webhook's controller."
            )
            return Check(name, FAILED, f"A webhook that JobSets pass does not answer. {error}", remedy)
        if "unknown field" in str(error):
            return Check(name, FAILED, f"It is too old for our JobSets. {error}", JOBSET_REMEDY)
        if error.status == 404:
            return Check(name, FAILED, str(error), "Create the namespace, or name another in the connection.")
        remedy = "Tasks need whatever this asks for. The other checks may say more."
        return Check(
            name, WARNING, f"It could not be tried, since a trial JobSet was refused. {error}", remedy
        )
    if "successPolicy" not in made["spec"]:
        return Check(
            name, FAILED, "JobSet's API is there, but no controller has its webhooks.", JOBSET_REMEDY
        )
    return Check(name, OK, "It answers, and would accept a job.")


async def check_queue(client: Client, asker: AccessReviewer, queue: str | None) -> Check:
    if not queue:
        return Check("queue", OFF, "Neither the connection nor the configuration names a queue.")
    try:
        await client.path("LocalQueue", asker.namespace)
        found = await client.find("LocalQueue", asker.namespace, queue)
    except ApiError as error:
        if error.status == 403:
            return Check("queue", WARNING, f"The queue {queue} cannot be read.", asker.remedy("jobs"))
        if error.status != 404:
            raise
        remedy = "Install Kueue, or name no queue."
        return Check("queue", FAILED, f"The cluster has no Kueue, so jobs skip the queue {queue}.", remedy)
    if found is None:
        remedy = f"Create it, or name one of these: kubectl -n {asker.namespace} get localqueues"
        return Check("queue", FAILED, f"There is no LocalQueue {asker.namespace}/{queue}.", remedy)
    if (active := condition(found, "Active")).get("status") != "True":
        cause = active.get("message", "Kueue has not looked at it").rstrip(".")
        remedy = f"See: kubectl describe clusterqueue {dig(found, 'spec', 'clusterQueue')}"
        return Check("queue", FAILED, f"The queue {queue} is not active: {cause}.", remedy)
    admitted, waiting = (found["status"].get(f"{key}Workloads", 0) for key in ("admitted", "pending"))
    return Check("queue", OK, f"The queue {queue} is active, with {admitted} admitted and {waiting} waiting.")


async def check_log_store(client: Client, asker: AccessReviewer, place: StoreEndpoint | None) -> Check:
    if place is None:
        return Check("log-store", OFF, "The connection names none, so a job's log goes with its pods.")
    store, day = store_at(place, client), Span.last(86400)
    try:
        for scheme in store.schemes:
            entry = await store.edge(Query({scheme.namespace: asker.namespace}), day, last=True)
            if entry and scheme.pod in entry.fields:
                return Check("log-store", OK, f"{store} has the lines of this namespace's pods.")
    except KonduktorError as error:
        remedy = "Check the connection's log_store fields, and that the store is up."
        if place.service and '"services/proxy"' in str(error):
            role = asker._replace(namespace=place.service[0]).remedy("log-store")
            remedy = f"The role's resourceNames must have {place.service[1]}. {role}"
        return Check("log-store", FAILED, str(error), remedy)
    remedy = "If pods have run here, check the collector, log_store_tenant and log_store_fields."
    return Check(
        "log-store", WARNING, f"{store} has no pod's line of this namespace from the last day.", remedy
    )


async def check_gpus(client: Client, asker: AccessReviewer, formats: Sequence[Format]) -> Check:
    try:
        counts = await count_gpus(client, formats)
    except ApiError as error:
        if error.status != 403:
            raise
        return Check("gpus", OFF, "Nodes cannot be listed.", asker.remedy("cluster-placement"))
    told = f"{'; '.join(map(str, counts)) or 'No node has one now'}."
    if any(each.type == UNLABELLED for each in counts):
        return Check("gpus", WARNING, told, "No job can choose an unlabelled GPU. Run GpuLabelOperator.")
    return Check("gpus", OK, told)
