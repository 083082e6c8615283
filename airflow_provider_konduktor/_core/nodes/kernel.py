"""Read what the GPU driver has written to nodes' kernel logs, by a short Job or from a log store."""

import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from importlib.resources import files

from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.logstore.store import SECOND, SKEW, LogStore, Query, Span
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.probe import MINIMAL_RESOURCES, Probe
from airflow_provider_konduktor._core.nodes.gpu_capacity import is_ready
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions, run_probes
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

BOOT = "Linux version [0-9]"
# awk, and the regular expressions of both stores, read this alike.
PATTERN = f"Xid [(]|fallen off the bus|RmInitAdapter failed|nvidia-peermem|{BOOT}"
MOUNTED_AT = "/kernel.log"
# As dmesg, syslog and /dev/kmsg write it.
OWN_TIME = re.compile(r"^.{0,80}?(\[ *\d+\.\d+\]|\d\d:\d\d:\d\d)|^\d+,\d+,\d+,")


@dataclass
class Readings:
    """By node: its lines in order, or why there are none. `strangers` have lines, and were not asked for."""

    lines: dict[str, list[str]] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    strangers: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ByJob:
    """With no `file`, from dmesg."""

    image: str
    file: str | None = None

    async def read(self, cluster: Cluster, options: ProbeOptions, nodes: Sequence[Object]) -> Readings:
        script = (
            files("airflow_provider_konduktor._core.manifests") / "scripts" / "kernel_log.sh"
        ).read_text()
        # What an earlier run read is of no use.
        key, readings, (container, pod) = uuid.uuid4().hex, Readings(), self._parts()
        probes = [Probe(node, "kernel", self.image, script, key, 0, container, pod) for node in nodes]
        options = replace(options, seconds=min(options.seconds, timings.kernel_log_timeout))
        async with aclosing(run_probes(cluster, options, probes)) as results:
            async for result in results:
                if not result.trouble:
                    readings.lines[result.probe.node_name] = result.lines
                elif is_ready(await cluster.find("Node", "", result.probe.node_name) or {}):
                    readings.unread[result.probe.node_name] = result.trouble
        return readings

    def _parts(self) -> tuple[Object, Object]:
        variables = {"KERNEL_PATTERN": PATTERN, "KERNEL_LOG": MOUNTED_AT if self.file else ""}
        container: Object = {
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "resources": MINIMAL_RESOURCES,
            "securityContext": {
                "runAsUser": 0,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                # The file is often syslog's own.
                "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE" if self.file else "SYSLOG"]},
            },
        }
        if not self.file:
            return container, {}
        container["volumeMounts"] = [{"name": "log", "mountPath": MOUNTED_AT, "readOnly": True}]
        return container, {"volumes": [{"name": "log", "hostPath": {"path": self.file, "type": "File"}}]}


@dataclass(frozen=True)
class FromStore:
    """`stream` has the fields that set the kernel's lines apart, since any pod can print such lines."""

    store: LogStore
    stream: Mapping[str, str]
    seconds: float

    async def read(self, cluster: Cluster, options: ProbeOptions, nodes: Sequence[Object]) -> Readings:
        span = Span.last(self.seconds)
        if not (sample := await self.store.edge(Query(self.stream), span, last=True)):
            raise ClusterError(
                f"{self.store} has no line with {dict(self.stream)} in that time, so no node can be judged. "
                "Check kernel_log_stream, and the collector."
            )
        if not (key := next((each.node for each in self.store.schemes if each.node in sample.fields), None)):
            raise ClusterError(
                f"The kernel's lines in {self.store} have no known field for their node. Name it in the "
                f"connection's log_store_fields. Their fields are {', '.join(sorted(sample.fields))}."
            )
        about = {node["metadata"]["name"]: node["metadata"] for node in nodes}
        # A collector may give the host's name, where the node's has a domain too, or the other way round.
        short = Counter(name.partition(".")[0] for name in about)
        by_host = {name.partition(".")[0]: name for name in about if short[name.partition(".")[0]] == 1}
        readings = Readings({name: [] for name in about})
        async for page in self.store.pages(Query(self.stream, text=PATTERN), span):
            for entry in page:
                said = entry.fields.get(key, "")
                host, dot, _ = said.partition(".")
                name = said if said in about else by_host.get(host)
                if name is None or (dot and name not in (said, host)):
                    readings.strangers.add(said)
                # An earlier node may have had the name.
                elif entry.time >= parse_time(about[name]["creationTimestamp"]) * SECOND - SKEW:
                    # A collector that restarts sends the same lines again, under new times of its own.
                    timed = entry.text if OWN_TIME.search(entry.text) else f"{entry.time} {entry.text}"
                    readings.lines[name].append(timed)
        return readings


def digest(line: str) -> str:
    """A kernel line has its time in it, so no other is the same."""
    return hashlib.sha256(line.encode(errors="replace")).hexdigest()[:16]
