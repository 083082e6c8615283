"""Match a namespace's jobs with their tasks, and delete those whose tasks have ended."""

from itertools import groupby

from airflow_provider_konduktor._airflow import task_state
from airflow_provider_konduktor._core.jobs.actions import orphans
from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, label_value
from airflow_provider_konduktor._runtime.connection import places
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Connector, Session
from airflow_provider_konduktor._runtime.connection.settings import installation_id
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor.exceptions import ClusterError, SpecError

NO_INSTALLATION_ID = (
    "Set [konduktor] installation_id (AIRFLOW__KONDUKTOR__INSTALLATION_ID) on the workers, to a name that no "
    "other Airflow has. Without it, another Airflow's jobs would look like orphans of this one."
)


def clean_up(task: TaskHandle, namespace: str | None, dry_run: bool) -> dict[str, list[str]]:
    if not (installation := installation_id()):
        raise SpecError(NO_INSTALLATION_ID)
    done: dict[str, list[str]] = {"stopped": [], "removed": []}
    selector = f"{INSTALLATION_LABEL}={label_value(installation)}"
    with Clusters(Connector.of(task.conn_id)) as clusters:
        namespace = clusters.session().namespace(namespace)
        stored = clusters.session().call(locations.list_all, namespace, selector)
        _clean_namespace(task, clusters.session(), namespace, installation, dry_run, done)
        outages = []
        for (address, other_namespace), group in groupby(sorted(stored, key=_place), _place):
            there = list(group)
            if outage := clusters.outage(address or None):
                names = ", ".join(each.metadata["name"] for each in there[:10])
                advice = f"If that cluster is gone for good, delete the Services {names}."
                outages.append(
                    f"The cluster of {address} has jobs from here, and cannot be read. {outage} {advice}"
                )
                continue
            if address:
                _clean_namespace(
                    task, clusters.session(address), other_namespace, installation, dry_run, done
                )
            for stale in (each for each in there if places.delete_if_stale(clusters, each, dry_run)):
                done["removed"].append(name := f"Service {stale.metadata['name']}")
                task.log.info(
                    "%s the %s, because %s is gone.",
                    "Would remove" if dry_run else "Removed",
                    name,
                    stale.name,
                )
    if outages:
        raise ClusterError(" ".join(outages))
    if not any(done.values()):
        task.log.info("Nothing was left behind.")
    return done


def _place(location: locations.Location) -> tuple[str, str]:
    return location.connection or "", location.namespace


def _clean_namespace(
    task: TaskHandle,
    session: Session,
    namespace: str,
    installation: str,
    dry_run: bool,
    done: dict[str, list[str]],
) -> None:
    stop_verb, remove_verb = ("Would stop", "Would remove") if dry_run else ("Stopped", "Removed")
    # List the objects before reading task states. A task that is cleared in between then creates a job that
    # is not in the list.
    found, refusals = session.call(orphans.find_job_resources, namespace, installation)
    for refusal in refusals:
        task.log.warning("%s", refusal)
    for resources in found:
        if not (reason := _reason_to_delete(task, resources)):
            continue
        if not dry_run:
            session.call(orphans.delete_orphans, resources)
        if resources.jobset and resources.is_live:
            name = resources.jobset["metadata"]["name"]
            done["stopped"].append(name)
            task.log.info("%s %s, because %s.", stop_verb, name, reason)
        for name in resources.unowned_names:
            done["removed"].append(name)
            task.log.info("%s the %s, because %s.", remove_verb, name, reason)


def _reason_to_delete(handle: TaskHandle, resources: orphans.JobResources) -> str | None:
    dag, run, task = (resources.origin[key] for key in ("dag-id", "run-id", "task-id"))
    index = int(resources.origin.get("map-index", -1))
    state = task_state.read_state(handle.context["ti"], dag, run, task, index)
    # With wait_for_completion=False, the job is meant to outlive a task that succeeded, and that task's run.
    is_intended = resources.is_detached and resources.jobset and state in ("success", task_state.MISSING)
    if state not in task_state.ENDED or is_intended:
        return None
    label = f"{dag}.{task}[{index}]" if index >= 0 else f"{dag}.{task}"
    status = "no longer exists" if state == task_state.MISSING else f"has the state {state}"
    return f"its task {label} of the run {run} {status}"
