"""This module validates `pod_config`, `jobset_config` and `custom_metadata`, which patch our objects."""

from collections.abc import Callable, Iterator
from typing import Any

from airflow_provider_konduktor._core.spec.fields import RESERVED_PREFIXES, time_limit
from airflow_provider_konduktor._core.spec.object_validation import PATCH_KEY, coerce
from airflow_provider_konduktor._core.spec.sections import Issue, Problems, under
from airflow_provider_konduktor._core.spec.tree import KeyPath, dig

CONTAINER, HELPER, REPLICATED_JOB = "konduktor-container", "konduktor-tools", "workers"
# These are our other init containers and sidecars, which a pod_config may also change.
RCLONE, MOUNTS, TAILSCALE = "konduktor-rclone", "konduktor-mounts", "konduktor-tailscale"
OUR_CONTAINERS = (HELPER, RCLONE, MOUNTS, TAILSCALE)
# An entry with one of these names means the task's container. SkyPilot calls it ray-node.
MAIN_NAMES = (None, CONTAINER, "ray-node")
# A patch may not set these fields of the task's container. Each has its error message.
RESERVED_CONTAINER_FIELDS = {
    "command": "would replace the script that starts setup and run. Put it in run.",
    "args": "would go to the script that starts setup and run. Put them in run.",
    "terminationMessagePath": "would lose the rank's exit code and result. Remove it.",
    "restartPolicy": "would restart one rank without the others. Set job_config.max_restarts.",
    PATCH_KEY: "would remove the task's own container. Remove it.",
}
# A patch may not set these fields of the replicated job. Each has the setting to use in its place.
RESERVED_JOB_FIELDS: dict[KeyPath, str] = {
    ("replicas",): "num_nodes",
    ("template", "spec", "parallelism"): "num_nodes",
    ("template", "spec", "completions"): "job_config.completions",
    ("template", "spec", "completionMode"): "num_nodes",
    ("template", "spec", "backoffLimit"): "job_config.max_restarts",
    ("template", "spec", "ttlSecondsAfterFinished"): "spec.ttlSecondsAfterFinished",
    ("template", "spec", "template"): "pod_config",
    (PATCH_KEY,): "a JobSet manifest",
}


def metadata(value: Any) -> dict[str, Any]:
    return checked_time_limit(coerce(value, "Metadata", patch=True))


def pod_config(value: Any) -> dict[str, Any]:
    return _checked(value, "PodConfig", _pod_problems)


def jobset_config(value: Any) -> dict[str, Any]:
    config = _checked(value, "JobSetConfig", _jobset_problems)
    for job in dig(config, "spec", "replicatedJobs") or ():
        job["name"] = REPLICATED_JOB
    return config


def _checked(value: Any, type_name: str, problems: Callable[[Any], Iterator[Issue]]) -> dict[str, Any]:
    """Return a patch converted to its type, or raise its type errors together with those from `problems`."""
    found = list(problems(value))
    try:
        result: dict[str, Any] = coerce(value, type_name, patch=True)
    except Problems as error:
        raise Problems([*error.issues, *found]) from None
    Problems.raise_any(found)
    checked_time_limit(result.get("metadata", {}))
    return result


def checked_time_limit(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata, or raise ValueError if it sets an invalid time limit."""
    time_limit(metadata.get("annotations", {}) | metadata.get("labels", {}))
    return metadata


def _items(data: Any, *path: str) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield the path and the content of each map in the list at `path`, which is not validated yet."""
    items = dig(data, *path)
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict):
            yield (*path, index), item


def _pod_problems(config: Any) -> Iterator[Issue]:
    if dig(config, "spec", "restartPolicy") not in (None, "Never"):
        yield ("spec", "restartPolicy"), RESERVED_CONTAINER_FIELDS["restartPolicy"]
    for kind in ("initContainers", "volumes"):
        for path, item in _items(config, "spec", kind):
            if PATCH_KEY in item and str(item.get("name")).startswith("konduktor-"):
                yield (*path, PATCH_KEY), "would remove a part that the pod's own scripts need. Remove it."
    for path, container in _items(config, "spec", "containers"):
        if container.get("name") == CONTAINER:
            yield from under(path, _container_problems(container))


def _container_problems(container: dict[str, Any]) -> Iterator[Issue]:
    for key, text in RESERVED_CONTAINER_FIELDS.items():
        if container.get(key) is not None:
            yield (key,), text
    for path, variable in _items(container, "env"):
        if str(variable.get("name")).startswith(RESERVED_PREFIXES):
            yield (*path, "name"), "starts with a prefix that the pod's own scripts use."


def _jobset_problems(config: Any) -> Iterator[Issue]:
    if dig(config, "spec", "network", "subdomain"):
        yield ("spec", "network", "subdomain"), "would be shared by every run, and serve only one. Remove it."
    for path, job in _items(config, "spec", "replicatedJobs"):
        if job.get("name") not in (None, REPLICATED_JOB):
            yield (*path, "name"), f"must be {REPLICATED_JOB}. For other jobs, use a JobSet manifest."
        for subpath, remedy in RESERVED_JOB_FIELDS.items():
            if dig(job, *subpath) is not None:
                yield (*path, *subpath), f"cannot be set here. Use {remedy}."


class Containers:
    """This class decides which container each entry of a pod_config refers to.

    Give it every pod_config in the order of merging, because an entry may refer to a container that an
    earlier one added.

    Attributes:
        image: The last image that was given for the task's own container.
    """

    def __init__(self) -> None:
        self.image: object = None
        self._known: set[tuple[object, str]] = {("initContainers", name) for name in OUR_CONTAINERS}

    def resolve(self, config: Any) -> tuple[list[Issue], list[Issue]]:
        """Set the name of each entry that means the task's container, and return errors and warnings."""
        problems: list[Issue] = []
        warnings: list[Issue] = []
        entries = list(_items(config, "spec", "containers"))
        for path, entry in (*entries, *_items(config, "spec", "initContainers")):
            name = entry.get("name")
            identity = (str(path[1]), str(name))
            is_regular = path[1] == "containers"
            is_alone = is_regular and len(entries) == 1
            lacks_image = identity not in self._known and not entry.get("image") and PATCH_KEY not in entry
            if (is_regular and name in MAIN_NAMES) or (is_alone and lacks_image):
                if name not in MAIN_NAMES:  # Konduktor merges a lone entry whatever its name.
                    warnings.append((path, f"has no image, so {name} is taken for the task's own container."))
                entry["name"] = CONTAINER
                self.image = entry.get("image") or self.image
            elif name == CONTAINER:
                problems.append((path, "has the name of the task's own container. Move it under containers."))
            elif lacks_image:
                problems.append(((*path, "image"), f"is required. The task's own container is {CONTAINER}."))
            else:
                if is_alone and entry.get("image") and not entry.keys() & {"command", "args"}:
                    text = f"is a sidecar. If it is the task's own container, name it {CONTAINER}."
                    warnings.append((path, text))
                self._known.add(identity)
        return problems, warnings
