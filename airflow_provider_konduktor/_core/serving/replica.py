"""Tell from a server's pod whether it is ready, has crashed, or is in a crash loop."""

import math

from airflow_provider_konduktor._core.kube.objects import condition, parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SECRETS_ANNOTATION
from airflow_provider_konduktor._core.pods.pod import Pod
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.timings import timings

READY_PROBES = {"startupProbe", "readinessProbe"}


class Replica(Pod):
    """A pod of a Deployment. Its containers are restarted, so their exit status soon moves to lastState."""

    noun = "replica"

    @property
    def secret_prefix(self) -> str:
        return dig(self.item, "metadata", "annotations", SECRETS_ANNOTATION) or ""

    @property
    def main_terminated(self) -> Object:
        statuses = (status for status in self.containers if status["name"] == self.main_container)
        return next(map(last_terminated, statuses), {})

    @property
    def ready_at(self) -> float | None:
        ready = condition(self.item, "Ready")
        return parse_time(ready["lastTransitionTime"]) if ready.get("status") == "True" else None

    def is_up(self, now: float) -> bool:
        """Return whether the pod is ready, and not just for a moment between the crashes of a crash loop."""
        if self.is_deleted or self.ready_at is None:
            return False
        ends = (last_terminated(each) for each in self.containers if each.get("restartCount", 0) > 1)
        has_looped = any(_run_seconds(end) < timings.crash_loop_run for end in ends)
        return not has_looped or now - self.ready_at >= timings.crash_loop_run

    @property
    def stopped_being_ready(self) -> bool:
        """Return whether the pod's containers were ready, and have crashed or failed a probe since.

        The condition Ready would also count a node that has stopped answering.
        """
        probed = {each["name"] for each in self.item["spec"]["containers"] if each.keys() & READY_PROBES}
        statuses = dig(self.item, "status", "containerStatuses") or ()
        if not probed:  # The pod is ready as soon as it starts, so it may never be seen unready.
            return any(map(last_terminated, statuses))
        if any(each.get("started") is False and not last_terminated(each) for each in statuses):
            return False
        # A pod that has never been ready still has the time from before its containers started.
        runs = (
            run for each in statuses for key in ("state", "lastState") for run in each.get(key, {}).values()
        )
        starts = [parse_time(run["startedAt"]) for run in runs if run.get("startedAt")]
        first_start = min(filter(lambda at: at > 0, starts), default=math.inf)
        ready = condition(self.item, "ContainersReady")
        return ready.get("status") == "False" and parse_time(ready["lastTransitionTime"]) > first_start

    @property
    def crash_loops(self) -> list[Object]:
        """Return the status of each container that is down after a restart. One crash may be bad luck."""
        spec = self.item["spec"]
        sidecars = (container for container in spec.get("initContainers", ()) if "restartPolicy" in container)
        # For these containers, even an exit code of 0 is a crash.
        long_running = {container["name"] for container in (*sidecars, *spec["containers"])}
        crashed = []
        for status in self.containers:
            is_down = status.get("restartCount") and "running" not in status["state"]
            terminated = is_down and last_terminated(status)
            if terminated and (terminated.get("exitCode") or status["name"] in long_running):
                crashed.append(status)
        return crashed


def last_terminated(status: Object) -> Object:
    """Return a container's most recent terminated state, or {}."""
    return status["state"].get("terminated") or dig(status, "lastState", "terminated") or {}


def _run_seconds(terminated: Object) -> float:
    if not (terminated.get("startedAt") and terminated.get("finishedAt")):
        return math.inf
    return parse_time(terminated["finishedAt"]) - parse_time(terminated["startedAt"])
