"""What `pod_config`, `jobset_config` and `custom_metadata` may hold."""

from collections.abc import Callable, Iterator
from typing import Any

from airflow_provider_konduktor._core.spec.fields import RESERVED_PREFIXES, time_limit
from airflow_provider_konduktor._core.spec.object_validation import DELETE, shaped
from airflow_provider_konduktor._core.spec.sections import Problems, Remark
from airflow_provider_konduktor._core.spec.tree import KeyPath, dig

CONTAINER, HELPER, REPLICATED_JOB = "konduktor-container", "konduktor-tools", "workers"
# Our other init containers and sidecars. A pod_config may change those too.
RCLONE, MOUNTS, TAILSCALE = "konduktor-rclone", "konduktor-mounts", "konduktor-tailscale"
OUR_CONTAINERS = (HELPER, RCLONE, MOUNTS, TAILSCALE)
# SkyPilot's name for the task's container.
MAIN_NAMES = (None, CONTAINER, "ray-node")
FIXED_IN_THE_CONTAINER = {
    "command": "would replace the script that starts setup and run. Put it in run.",
    "args": "would go to the script that starts setup and run. Put them in run.",
    "terminationMessagePath": "would lose the rank's exit code and result. Remove it.",
    "restartPolicy": "would restart one rank without the others. Set job_config.max_restarts.",
    DELETE: "would remove the task's own container. Remove it.",
}
FIXED_IN_THE_JOB: dict[KeyPath, str] = {
    ("replicas",): "num_nodes",
    ("template", "spec", "parallelism"): "num_nodes",
    ("template", "spec", "completions"): "job_config.completions",
    ("template", "spec", "completionMode"): "num_nodes",
    ("template", "spec", "backoffLimit"): "job_config.max_restarts",
    ("template", "spec", "ttlSecondsAfterFinished"): "spec.ttlSecondsAfterFinished",
    ("template", "spec", "template"): "pod_config",
    (DELETE,): "a JobSet manifest",
}


def metadata(value: Any) -> dict[str, Any]:
    return checked_time_limit(shaped(value, "Metadata", patch=True))


def pod_config(value: Any) -> dict[str, Any]:
    return _checked(value, "PodConfig", _pod_problems)


def jobset_config(value: Any) -> dict[str, Any]:
    config = _checked(value, "JobSetConfig", _jobset_problems)
    for job in dig(config, "spec", "replicatedJobs") or ():
        job["name"] = REPLICATED_JOB
    return config


def _checked(value: Any, kind: str, problems: Callable[[Any], Iterator[Remark]]) -> dict[str, Any]:
    found = list(problems(value))
    try:
        result: dict[str, Any] = shaped(value, kind, patch=True)
    except Problems as error:
        raise Problems([*error.found, *found]) from None
    Problems.raise_any(found)
    checked_time_limit(result.get("metadata", {}))
    return result


def checked_time_limit(about: dict[str, Any]) -> dict[str, Any]:
    time_limit(about.get("annotations", {}) | about.get("labels", {}))
    return about


def _items(data: Any, *path: str) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """The maps in a list that has not been checked yet."""
    items = dig(data, *path)
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict):
            yield (*path, index), item


def _pod_problems(config: Any) -> Iterator[Remark]:
    if dig(config, "spec", "restartPolicy") not in (None, "Never"):
        yield ("spec", "restartPolicy"), FIXED_IN_THE_CONTAINER["restartPolicy"]
    for kind in ("initContainers", "volumes"):
        for path, item in _items(config, "spec", kind):
            if DELETE in item and str(item.get("name")).startswith("konduktor-"):
                yield (*path, DELETE), "would remove a part that the pod's own scripts need. Remove it."
    for path, container in _items(config, "spec", "containers"):
        if container.get("name") == CONTAINER:
            yield from (((*path, *within), text) for within, text in _container_problems(container))


def _container_problems(container: dict[str, Any]) -> Iterator[Remark]:
    for key, text in FIXED_IN_THE_CONTAINER.items():
        if container.get(key) is not None:
            yield (key,), text
    for path, variable in _items(container, "env"):
        if str(variable.get("name")).startswith(RESERVED_PREFIXES):
            yield (*path, "name"), "starts with a prefix that the pod's own scripts use."


def _jobset_problems(config: Any) -> Iterator[Remark]:
    if dig(config, "spec", "network", "subdomain"):
        yield ("spec", "network", "subdomain"), "would be shared by every run, and serve only one. Remove it."
    for path, job in _items(config, "spec", "replicatedJobs"):
        if job.get("name") not in (None, REPLICATED_JOB):
            yield (
                (*path, "name"),
                f"must be {REPLICATED_JOB}. For other jobs, pass a JobSet manifest as spec.",
            )
        for within, remedy in FIXED_IN_THE_JOB.items():
            if dig(job, *within) is not None:
                yield (*path, *within), f"cannot be set here. Use {remedy}."


class Containers:
    """Works out which container each entry means, through every pod_config in the order of their merging.

    Attributes:
        image: The last one given for the task's own container.
    """

    def __init__(self) -> None:
        self.image: object = None
        self._known: set[tuple[object, str]] = {("initContainers", name) for name in OUR_CONTAINERS}

    def name(self, config: Any) -> tuple[list[Remark], list[Remark]]:
        """Write in the name of the task's own container. Returns problems and warnings."""
        problems: list[Remark] = []
        warnings: list[Remark] = []
        entries = list(_items(config, "spec", "containers"))
        for path, entry in (*entries, *_items(config, "spec", "initContainers")):
            name, is_plain = entry.get("name"), path[1] == "containers"
            lacks_image = (
                (path[1], str(name)) not in self._known and not entry.get("image") and DELETE not in entry
            )
            if is_plain and (name in MAIN_NAMES or (lacks_image and len(entries) == 1)):
                if name not in MAIN_NAMES:  # Konduktor merges a lone entry whatever its name.
                    warnings.append((path, f"has no image, so {name} is taken for the task's own container."))
                entry["name"], self.image = CONTAINER, entry.get("image") or self.image
            elif name == CONTAINER:
                problems.append((path, "has the name of the task's own container. Move it under containers."))
            elif lacks_image:
                problems.append(((*path, "image"), f"is required. The task's own container is {CONTAINER}."))
            else:
                if (
                    is_plain
                    and len(entries) == 1
                    and entry.get("image")
                    and not entry.keys() & {"command", "args"}
                ):
                    warnings.append(
                        (path, f"is a sidecar. If it is the task's own container, name it {CONTAINER}.")
                    )
                self._known.add((str(path[1]), str(name)))
        return problems, warnings
