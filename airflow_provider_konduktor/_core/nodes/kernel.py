"""Read the GPU driver's lines from the kernel logs of nodes, with a short Job or from a log store."""

import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.logstore.store import SECOND, SKEW, LogStore, Query, Span
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.parts import read_script
from airflow_provider_konduktor._core.manifests.probe import MINIMAL_RESOURCES, Probe
from airflow_provider_konduktor._core.nodes.gpu_capacity import is_ready
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions, run_probes
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

BOOT = "Linux version [0-9]"
# This pattern means the same to awk and to both log stores.
PATTERN = f"Xid [(]|fallen off the bus|RmInitAdapter failed|nvidia-peermem|{BOOT}"
MOUNT_PATH = "/kernel.log"
# This matches the time at the start of a line, as dmesg, syslog and /dev/kmsg write it.
KERNEL_TIMESTAMP = re.compile(r"^.{0,80}?(\[ *\d+\.\d+\]|\d\d:\d\d:\d\d)|^\d+,\d+,\d+,")


@dataclass
class KernelLogs:
    """The kernel lines that were read for some nodes.

    Attributes:
        lines: Each node's lines, in order.
        unread: Why a node's log could not be read. A node that is not ready may be in neither mapping.
        unknown_nodes: Names that the store has lines for, and that match none of the nodes.
    """

    lines: dict[str, list[str]] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    unknown_nodes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class JobSource:
    """Reads kernel logs with a Job on each node, from `file` on the host or else from dmesg."""

    image: str
    file: str | None = None

    async def read(self, cluster: Cluster, options: ProbeOptions, nodes: Sequence[Object]) -> KernelLogs:
        script = read_script("kernel_log.sh")
        container, pod = self._container_and_pod()
        # A new key gives the Jobs new names, because the output of an earlier run's Job is out of date.
        key = uuid.uuid4().hex
        logs = KernelLogs()
        probes = [Probe(node, "kernel", self.image, script, key, 0, container, pod) for node in nodes]
        options = replace(options, seconds=min(options.seconds, timings.kernel_log_timeout))
        async with aclosing(run_probes(cluster, options, probes)) as results:
            async for result in results:
                if not result.error:
                    logs.lines[result.probe.node_name] = result.lines
                elif is_ready(await cluster.find("Node", "", result.probe.node_name) or {}):
                    logs.unread[result.probe.node_name] = result.error
        return logs

    def _container_and_pod(self) -> tuple[Object, Object]:
        variables = {"KERNEL_PATTERN": PATTERN, "KERNEL_LOG": MOUNT_PATH if self.file else ""}
        container: Object = {
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "resources": MINIMAL_RESOURCES,
            "securityContext": {
                "runAsUser": 0,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                # Reading the file needs DAC_OVERRIDE, because it often belongs to the syslog user.
                "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE" if self.file else "SYSLOG"]},
            },
        }
        if not self.file:
            return container, {}
        container["volumeMounts"] = [{"name": "log", "mountPath": MOUNT_PATH, "readOnly": True}]
        return container, {"volumes": [{"name": "log", "hostPath": {"path": self.file, "type": "File"}}]}


@dataclass(frozen=True)
class StoreSource:
    """Reads the last `seconds` of kernel logs from a log store.

    `stream` holds the fields that identify the kernel's lines. Any pod could print lines that look the same.
    """

    store: LogStore
    stream: Mapping[str, str]
    seconds: float

    async def read(self, cluster: Cluster, options: ProbeOptions, nodes: Sequence[Object]) -> KernelLogs:
        span = Span.last(self.seconds)
        if not (sample := await self.store.find_one(Query(self.stream), span, last=True)):
            raise ClusterError(
                f"{self.store} has no line with {dict(self.stream)} in that time, so no node can be checked. "
                "Check kernel_log_stream, and the collector."
            )
        node_field = next((scheme.node for scheme in self.store.schemes if scheme.node in sample.fields), "")
        if not node_field:
            raise ClusterError(
                f"The kernel's lines in {self.store} have no known field for their node. Name it in the "
                f"connection's log_store_fields. Their fields are {', '.join(sorted(sample.fields))}."
            )
        created = {node["metadata"]["name"]: node["metadata"]["creationTimestamp"] for node in nodes}
        # A collector may report a short host name where the node's name has a domain, or the reverse.
        host_counts = Counter(name.partition(".")[0] for name in created)
        by_host = {name.partition(".")[0]: name for name in created}
        logs = KernelLogs({name: [] for name in created})
        async for page in self.store.pages(Query(self.stream, text=PATTERN), span):
            for entry in page:
                reported = entry.fields.get(node_field, "")
                host, dot, _ = reported.partition(".")
                name = by_host[host] if reported not in created and host_counts[host] == 1 else reported
                if name not in created or (dot and name not in (reported, host)):
                    logs.unknown_nodes.add(reported)
                # Older lines are from an earlier node that had the same name.
                elif entry.time >= parse_time(created[name]) * SECOND - SKEW:
                    # The kernel's own time is preferred, because a collector that restarts sends the same
                    # lines again with new times.
                    has_time = KERNEL_TIMESTAMP.search(entry.text)
                    logs.lines[name].append(entry.text if has_time else f"{entry.time} {entry.text}")
        return logs


def digest(line: str) -> str:
    """Return a short hash that identifies a kernel line. Each line is unique because it has a timestamp."""
    return hashlib.sha256(line.encode(errors="replace")).hexdigest()[:16]
