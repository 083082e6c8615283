"""Check each cluster component that a job depends on, without changing anything."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from airflow_provider_konduktor._core.checks.check import FAILED, OFF, OK, WARNING, Check
from airflow_provider_konduktor._core.checks.permissions import AccessReviewer
from airflow_provider_konduktor._core.kube.client import API_PATHS, STRICT, Client
from airflow_provider_konduktor._core.kube.errors import JOBSET_REMEDY, NO_JOBSET_API, ApiError, ignore_status
from airflow_provider_konduktor._core.kube.objects import condition
from airflow_provider_konduktor._core.logstore.backends import create_store
from airflow_provider_konduktor._core.logstore.endpoint import StoreEndpoint
from airflow_provider_konduktor._core.logstore.store import Query, Span
from airflow_provider_konduktor._core.manifests.conventions import JOBSET_API, Object
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import Format
from airflow_provider_konduktor._core.nodes.gpu_capacity import UNLABELLED, count_gpus
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError

CONTROLLER_REMEDY = "See why it is down: kubectl -n jobset-system describe pods"


async def check_server(client: Client, namespace: str) -> tuple[Check, AccessReviewer]:
    """Check that the API server accepts the credentials, and find out the user. Raise ClusterError if not."""
    version = await client.request("GET", "/version")
    if not (isinstance(version, dict) and "gitVersion" in version):
        raise ClusterError("The server at that address does not answer as Kubernetes does.")
    await client.request("GET", "/api")  # Unlike /version, this needs valid credentials.
    user = None
    with suppress(ApiError):
        review = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        user = dig(review, "status", "userInfo", "username")
    who = f" as {user}" if user else ""
    detail = f"Reached Kubernetes {version['gitVersion']}{who}, for the namespace {namespace}."
    return Check("server", OK, detail), AccessReviewer(namespace, user)


async def check_api(client: Client) -> Check:
    """Check that the cluster serves the JobSet API."""
    try:
        await client.request("GET", API_PATHS["JobSet"])
    except ClusterError as error:
        if str(error) != NO_JOBSET_API:
            raise
        return Check("jobset-api", FAILED, f"The cluster does not serve {JOBSET_API}.", JOBSET_REMEDY)
    return Check("jobset-api", OK, f"The cluster serves {JOBSET_API}.")


async def check_controller(client: Client, jobset: Object) -> Check:
    """Check that the JobSet controller is running, by creating `jobset` as a dry run.

    The controller's own process serves the webhook that fills in a JobSet's defaults.
    """
    result = partial(Check, "jobset-controller")
    path = await client.path("JobSet", jobset["metadata"]["namespace"])
    try:
        created = await client.request("POST", path, jobset, STRICT | {"dryRun": "All"})
    except ApiError as error:
        text = str(error)
        if "failed calling webhook" in text:
            is_jobsets = ("jobset-webhook" in text or "jobset-x-k8s-io" in text) and "kueue" not in text
            remedy = CONTROLLER_REMEDY if is_jobsets else "Fix the controller that serves that webhook."
            return result(FAILED, f"A webhook for JobSets does not answer. {text}", remedy)
        if "unknown field" in text:
            return result(FAILED, f"The JobSet controller is too old. {text}", JOBSET_REMEDY)
        if error.status == 404:
            return result(FAILED, text, "Create the namespace, or name another in the connection.")
        remedy = "Tasks must meet the same requirement. The other checks may say more."
        return result(WARNING, f"It could not be checked, since a trial JobSet was refused. {text}", remedy)
    if "successPolicy" not in created["spec"]:
        return result(FAILED, "The JobSet API exists, but no controller serves its webhooks.", JOBSET_REMEDY)
    return result(OK, "The controller answers, and would accept a job.")


async def check_queue(client: Client, reviewer: AccessReviewer, queue: str | None) -> Check:
    """Check that the Kueue LocalQueue exists and is active."""
    if not queue:
        return Check("queue", OFF, "Neither the connection nor the configuration names a queue.")
    try:
        # This raises a 404 if Kueue is not installed, which `find` would report as a missing queue.
        await client.path("LocalQueue", reviewer.namespace)
        found = await client.find("LocalQueue", reviewer.namespace, queue)
    except ApiError as error:
        if error.status == 403:
            return Check("queue", WARNING, f"The queue {queue} cannot be read.", reviewer.remedy("jobs"))
        if error.status != 404:
            raise
        remedy = "Install Kueue, or name no queue."
        return Check("queue", FAILED, f"The cluster has no Kueue, so jobs skip the queue {queue}.", remedy)
    if found is None:
        remedy = f"Create it, or name one of these: kubectl -n {reviewer.namespace} get localqueues"
        return Check("queue", FAILED, f"There is no LocalQueue {reviewer.namespace}/{queue}.", remedy)
    if (active := condition(found, "Active")).get("status") != "True":
        cause = active.get("message", "Kueue has not reconciled it").rstrip(".")
        remedy = f"See: kubectl describe clusterqueue {dig(found, 'spec', 'clusterQueue')}"
        return Check("queue", FAILED, f"The queue {queue} is not active: {cause}.", remedy)
    admitted, waiting = (found["status"].get(f"{key}Workloads", 0) for key in ("admitted", "pending"))
    return Check("queue", OK, f"The queue {queue} is active, with {admitted} admitted and {waiting} waiting.")


async def check_log_store(client: Client, reviewer: AccessReviewer, endpoint: StoreEndpoint | None) -> Check:
    """Check that the log store has a line from one of this namespace's pods within the last day."""
    if endpoint is None:
        return Check("log-store", OFF, "The connection has no log store, so logs are deleted with pods.")
    store = create_store(endpoint, client)
    day = Span.last(86400)
    try:
        for scheme in store.schemes:
            entry = await store.find_one(Query({scheme.namespace: reviewer.namespace}), day, last=True)
            if entry and scheme.pod in entry.fields:
                return Check("log-store", OK, f"{store} has logs from this namespace's pods.")
    except KonduktorError as error:
        remedy = "Check the connection's log_store fields, and that the store is up."
        if endpoint.service and '"services/proxy"' in str(error):
            role = reviewer._replace(namespace=endpoint.service[0]).remedy("log-store")
            remedy = f"The role's resourceNames must have {endpoint.service[1]}. {role}"
        return Check("log-store", FAILED, str(error), remedy)
    remedy = "If pods have run here, check the collector, log_store_tenant and log_store_fields."
    return Check("log-store", WARNING, f"{store} has no logs from this namespace in the last day.", remedy)


async def check_gpus(client: Client, reviewer: AccessReviewer, formats: Sequence[Format]) -> Check:
    """Count the cluster's GPUs, and warn if some have no label that says their type."""
    with ignore_status(403):
        counts = await count_gpus(client, formats)
        detail = f"{'; '.join(map(str, counts)) or 'No node has a GPU now'}."
        if any(count.type == UNLABELLED for count in counts):
            remedy = "No job can choose an unlabelled GPU. Run GpuLabelOperator."
            return Check("gpus", WARNING, detail, remedy)
        return Check("gpus", OK, detail)
    return Check("gpus", OFF, "Nodes cannot be listed.", reviewer.remedy("cluster-placement"))
