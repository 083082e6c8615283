"""This module describes the entries of a task file's resources, as a JobSet or a Deployment stores them.

A monitor has no task file. So an annotation lists all entries, and a Secret holds the JobSet of each entry
that is in the job's own cluster.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from airflow_provider_konduktor._core.conversions import from_annotation, pack
from airflow_provider_konduktor._core.manifests import conventions, objects, variables
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.manifests.identity import ENTRIES_ANNOTATION, Identity
from airflow_provider_konduktor._core.manifests.registry import LOGIN_PREFIX
from airflow_provider_konduktor._core.spec.loaded import LoadedTask


@dataclass(frozen=True)
class Entry:
    """What each pod of one entry asks for.

    Attributes:
        number: Its position in the list, from 1.
        connection: The id of its cluster's connection. A context other than the connection's follows an @.
        memory_size: The bytes that a pod may use, by which the entries are compared after an OOM kill.
        has_autoscaler: Whether the cluster's configuration names a node autoscaler.
    """

    number: int
    accelerators: str | None
    cpus: str | None
    memory: str | None
    image_id: str
    use_spot: bool | None
    queue: str | None
    connection: str | None
    memory_size: int
    has_autoscaler: bool

    @classmethod
    def of(cls, number: int, loaded: LoadedTask, item: Object, own_connection: str | None) -> "Entry":
        """Return the entry for which `item` was rendered, which also shows defaults and `pod_config`."""
        from kubernetes.utils import parse_quantity

        resources, main = loaded.task.resources, conventions.pod_specs(item)[0]["containers"][0]
        requests, limits = (main["resources"].get(bound, {}) for bound in ("requests", "limits"))
        amounts = requests | limits
        return cls(
            number,
            str(resources.accelerators) if resources.accelerators else None,
            amounts.get("cpu"),
            amounts.get("memory"),
            resources.image_id,
            resources.use_spot,
            item["metadata"]["labels"].get(QUEUE_LABEL),
            loaded.cluster or own_connection,
            # A request with no limit is more than a limit of the same size.
            int(parse_quantity(amounts.get("memory", 0))) + ("memory" not in limits),
            bool(loaded.layers.last("autoscaler")),
        )

    def describe(self) -> dict[str, Any]:
        """Return what the XCom `resources` and the pod's variables show."""
        keys = ("accelerators", "cpus", "memory", "image_id", "use_spot", "queue", "connection")
        return {"entry": self.number} | {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        parts = (
            self.accelerators,
            self.cpus and f"{self.cpus} CPUs",
            self.memory and f"{self.memory} of memory",
            {True: "spot", False: "on demand", None: ""}[self.use_spot],
            self.queue and f"queue {self.queue}",
            f"image {self.image_id}",
            self.connection and f"connection {self.connection}",
        )
        return f"entry {self.number} ({', '.join(filter(None, parts))})"


@dataclass(frozen=True)
class Entries:
    """All entries of a job or a server, and what has been learnt about them.

    Attributes:
        current: The index of the entry that the object has.
        prefers_room: Whether an entry that has room goes before an earlier one that has none.
        since: When the job took this entry, or last found that no other was better.
        out_of_memory: The largest `memory_size` that has run out of memory, in any try.
        refused: The indexes of the entries that their cluster has said it will never start.
        waited: The indexes of the entries with which the job has waited for `fallback_seconds`.
    """

    all: tuple[Entry, ...]
    current: int = 0
    fallback_seconds: int = 600
    prefers_room: bool = False
    since: float = 0
    out_of_memory: int | None = None
    refused: tuple[int, ...] = ()
    waited: tuple[int, ...] = ()

    @classmethod
    def of(cls, item: Object) -> "Entries | None":
        return from_annotation(cls, item, ENTRIES_ANNOTATION)

    @property
    def entry(self) -> Entry:
        return self.all[self.current]

    @property
    def spans_clusters(self) -> bool:
        return len({entry.connection for entry in self.all}) > 1

    def is_in_same_cluster(self, index: int) -> bool:
        return self.all[index].connection == self.entry.connection

    def usable(self) -> list[int]:
        """Return the indexes of the entries that are left, in the order of the list, from the current one.

        If even the largest has run out of memory, those of that size are left, for a retry to use.
        """
        too_small = min(self.out_of_memory or 0, max(entry.memory_size for entry in self.all) - 1)
        order = (*range(self.current, len(self.all)), *range(self.current))
        return [
            index for index in order if index not in self.refused and self.all[index].memory_size > too_small
        ]

    def alternatives(self) -> list[int]:
        return [index for index in self.usable() if index != self.current]

    def as_annotation(self) -> dict[str, str]:
        return {ENTRIES_ANNOTATION: json.dumps(asdict(self))}


def mark(item: Object, entries: Entries) -> None:
    """Store the entries on a manifest, and tell the task's container which of them it runs on."""
    entry = entries.entry
    item["metadata"]["annotations"] |= entries.as_annotation()
    added = {"KONDUKTOR_RESOURCES_ENTRY": entry.number, "KONDUKTOR_RESOURCES": json.dumps(entry.describe())}
    variables.prepend_env(conventions.pod_specs(item)[0]["containers"][0], added)


def entries_secret(loaded: LoadedTask, identity: Identity, jobsets: dict[int, Object]) -> Object:
    """Return the Secret that holds these JobSets, by the index of their entry."""
    name, data = conventions.entries_secret(identity.name), {"jobsets": pack(jobsets)}
    return objects.owned_object(loaded, identity, "Secret", name, data=data)


def check_one_registry(loaded: LoadedTask, rendered: Sequence[list[Object]]) -> None:
    """Raise SpecError if one login would go to the registries of several entries' images."""
    secrets = (
        item for items in rendered for item in items if item.get("type", "").endswith("dockerconfigjson")
    )
    if len({str(secret["data"]) for secret in secrets}) > 1:
        text = f"has images from several registries, and one login. Set {LOGIN_PREFIX}SERVER to its registry."
        raise loaded.error("resources", text)
