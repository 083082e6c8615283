"""Find nodes with GPU faults, taint them, and remove the taint once they pass a test.

A run has three steps. It reads the kernel log of each GPU node, taints the nodes that have a new hardware
fault, and then runs the user's test on the nodes that an earlier run tainted.
"""

import math
import re
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.probe import MINIMAL_RESOURCES, Probe
from airflow_provider_konduktor._core.monitor.events import Note
from airflow_provider_konduktor._core.nodes import taints
from airflow_provider_konduktor._core.nodes.gpu_capacity import is_ready
from airflow_provider_konduktor._core.nodes.kernel import BOOT, JobSource, KernelLogs, StoreSource, digest
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions, run_probes, runtime_for_gpus
from airflow_provider_konduktor._core.pods.gpu_faults import APPLICATION, HARDWARE, OTHER, GpuFault, fault_in
from airflow_provider_konduktor._core.spec.tree import dig

MAX_NAMED = 8
# The resources of both whole GPUs and MIG slices have this prefix.
NVIDIA_PREFIX = "nvidia.com/"
HEADINGS = {
    HARDWARE: "has a hardware fault",
    APPLICATION: "has errors that only need the application to start again",
    OTHER: "has other GPU events, which need no action",
}


@dataclass(frozen=True)
class Policy:
    """Says what a health check may do.

    Attributes:
        act: Whether to change taints. If false, faults are only reported.
        max_share: The largest fraction of the GPU nodes that may be tainted.
        test: The command that a tainted node must pass before its taint is removed.
        ignore: Names of faults, such as "Xid 63", that never count as hardware faults.
        count: Names of faults that always count as hardware faults.
    """

    act: bool
    max_share: float
    test: str | None
    test_image: str
    ignore: Collection[str] = ()
    count: Collection[str] = ()


@dataclass
class Health:
    """The result of a health check, by node name.

    Attributes:
        faulty: The hardware faults that no earlier run has acted on.
        tainted: The nodes that this run tainted. Those tainted earlier are in `lifted` or `still_tainted`.
        held_back: The faulty nodes that were not tainted because of `max_share`.
        lifted: The nodes whose taint was removed.
        still_tainted: Why a node keeps its taint.
        skipped: The nodes that were not ready.
        unread: Why a node's kernel log could not be read.
    """

    healthy: list[str] = field(default_factory=list)
    faulty: dict[str, list[str]] = field(default_factory=dict)
    tainted: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    lifted: list[str] = field(default_factory=list)
    still_tainted: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)


def new_faults(lines: Sequence[str], last_handled: str, policy: Policy) -> dict[GpuFault, str]:
    """Return the faults after the last boot and after the line whose digest is `last_handled`.

    Each fault maps to the digest of its latest line, and the most recent fault comes last.
    """
    faults: dict[GpuFault, str] = {}
    for line in lines:
        fault = fault_in(line)
        if digest(line) == last_handled or (not fault and re.search(BOOT, line)):
            faults.clear()
        elif fault:
            if fault.name in (*policy.ignore, *policy.count):
                fault = replace(fault, blame=OTHER if fault.name in policy.ignore else HARDWARE)
            faults.pop(fault, None)
            faults[fault] = digest(line)
    return faults


async def check_nodes(
    cluster: Cluster, options: ProbeOptions, selector: str, source: JobSource | StoreSource, policy: Policy
) -> AsyncGenerator[Note | Health, None]:
    """Check the GPU nodes that match `selector`. Yield notes for the log, and finally the result."""
    check = _NodeCheck(cluster, options, source, policy)
    nodes = await _gpu_nodes(cluster, selector)
    yield Note(f"Nodes with NVIDIA GPUs: {len(nodes)}.")
    for step in (check.read, check.taint, check.retest):
        async with aclosing(step(nodes)) as sentences:
            async for sentence in sentences:
                yield Note(sentence)
    yield check.report


async def _gpu_nodes(cluster: Cluster, selector: str = "") -> list[Object]:
    nodes, _ = await cluster.list("Node", "", selector)
    return [node for node in nodes if taints.faulty_taint(node) or _has_gpu_resource(node)]


def _has_gpu_resource(node: Object) -> bool:
    # A node that has lost all its GPUs still has the resource, with a count of 0.
    return any(key.startswith(NVIDIA_PREFIX) for key in dig(node, "status", "capacity") or ())


def _name(node: Object) -> str:
    return str(node["metadata"]["name"])


def _list_faults(faults: Collection[GpuFault]) -> str:
    listed = ", ".join(map(str, list(faults)[:MAX_NAMED]))
    return f"{listed} and more" if len(faults) > MAX_NAMED else listed


@dataclass
class _NodeCheck:
    """One run of the health check. Each step fills in `report`, and yields sentences for the log."""

    cluster: Cluster
    options: ProbeOptions
    source: JobSource | StoreSource
    policy: Policy
    report: Health = field(default_factory=Health)
    hardware_faults: dict[str, dict[GpuFault, str]] = field(default_factory=dict)

    async def read(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        """Read the kernel log of each node, and record its faults."""
        # A log store also has the lines of a node that has stopped responding.
        readable = [node for node in nodes if is_ready(node) or isinstance(self.source, StoreSource)]
        logs = await self.source.read(self.cluster, self.options, readable)
        if unknown := sorted(logs.unknown_nodes)[:MAX_NAMED]:
            yield f"The log store has kernel lines from nodes that are not checked: {', '.join(unknown)}."
        for node in nodes:
            name = _name(node)
            if name in logs.unread:
                self.report.unread[name] = logs.unread[name]
                yield f"The kernel log of {name} could not be read: {logs.unread[name]}"
            elif name not in logs.lines:
                self.report.skipped.append(name)
                yield f"{name} is skipped: it is not ready."
            else:
                for sentence in self._record_faults(node, logs.lines[name]):
                    yield sentence

    def _record_faults(self, node: Object, lines: list[str]) -> list[str]:
        """Record the node's new faults, and return sentences that describe them."""
        name = _name(node)
        by_blame: dict[str, dict[GpuFault, str]] = {blame: {} for blame in HEADINGS}
        for fault, line in new_faults(lines, taints.TaintRecord.of(node).line, self.policy).items():
            by_blame[fault.blame][fault] = line
        if by_blame[HARDWARE]:
            self.hardware_faults[name] = by_blame[HARDWARE]
            self.report.faulty[name] = list(map(str, by_blame[HARDWARE]))[:MAX_NAMED]
        elif not taints.faulty_taint(node):
            self.report.healthy.append(name)
        found = [f"{HEADINGS[blame]}: {_list_faults(faults)}" for blame, faults in by_blame.items() if faults]
        return [f"{name} {finding}." for finding in found or ["has no new GPU fault"]]

    async def taint(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        """Taint the nodes with new hardware faults, or update their records if they are tainted already."""
        untainted = []
        for node in nodes:
            if _name(node) not in self.hardware_faults:
                continue
            if not self.policy.act:
                yield f"{_name(node)} is left as it is. With taint=True it would be taken out of use."
            elif taints.faulty_taint(node):
                await self._record_on_node(node)
            else:
                untainted.append(node)
        if untainted:
            limit = await self._taint_within_max_share(untainted)
            for name in self.report.tainted:
                yield f"{name} is tainted, so no new pod goes there. Its running pods are not evicted."
            for name in self.report.held_back:
                yield f"{name} is not tainted: {limit}"

    async def _record_on_node(self, node: Object, add: bool = False) -> Object:
        faults = self.hardware_faults[_name(node)]
        return await taints.taint(self.cluster, node, list(faults.values())[-1], _list_faults(faults), add)

    async def _taint_within_max_share(self, nodes: Sequence[Object]) -> str:
        """Taint as many nodes as `max_share` allows, and return a sentence that states the limit."""
        budget, limit = await self._taint_budget()
        tainted: list[tuple[Object, Object]] = []
        for node in nodes:
            if len(tainted) >= budget:
                self.report.held_back.append(_name(node))
            elif taints.has_our_taint(updated := await self._record_on_node(node, add=True)):
                tainted.append((node, updated))
        if tainted:
            # Another run may be tainting nodes too, so count again and undo any excess.
            budget, limit = await self._taint_budget()
            for _ in range(min(-budget, len(tainted))):
                node, updated = tainted.pop()
                await taints.lift(self.cluster, updated, taints.TaintRecord.of(node).line)
                self.report.held_back.append(_name(node))
        self.report.tainted = [_name(node) for node, _ in tainted]
        return limit

    async def _taint_budget(self) -> tuple[int, str]:
        """Return how many more nodes may be tainted, and a sentence that states the limit."""
        nodes = await _gpu_nodes(self.cluster)
        share = self.policy.max_share
        # Without rounding, a product such as 0.29 * 100 would fall just short of a whole number.
        allowed = math.floor(round(share * len(nodes), 6))
        limit = f"max_share is {share:g}, which allows {allowed} of the {len(nodes)} GPU nodes."
        return allowed - len(list(filter(taints.faulty_taint, nodes))), limit

    async def retest(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        """Test the nodes that were tainted before this run, and remove the taint from those that pass."""
        to_test, passed = [], []
        for node in filter(taints.faulty_taint, nodes):
            if reason := self._reason_not_to_test(node):
                yield self._keep_taint(node, reason)
            else:
                to_test.append(node)
                yield f"{_name(node)} was tainted for {taints.TaintRecord.of(node).cause}. Its test starts."
        runtime = await runtime_for_gpus(self.cluster) if to_test else {}
        probes = [self._test_probe(node, runtime) for node in to_test]
        async with aclosing(run_probes(self.cluster, self.options, probes)) as results:
            async for result in results:
                if result.error:
                    yield self._keep_taint(result.probe.node, f"Its test did not pass: {result.error}")
                else:
                    passed.append(result.probe.node)
        if passed:
            # A test can exit with 0 and still trigger the fault again, so the kernel logs are read once more.
            logs = await self.source.read(self.cluster, self.options, passed)
            for node in passed:
                yield await self._untaint_if_healthy(node, logs)

    async def _untaint_if_healthy(self, node: Object, logs: KernelLogs) -> str:
        name = _name(node)
        self._record_faults(node, logs.lines.get(name, []))
        if error := logs.unread.get(name):
            self.report.unread[name] = error
            return self._keep_taint(node, f"Its kernel log could not be read after its test: {error}")
        if name not in logs.lines:
            return self._keep_taint(node, "It is not ready.")
        if name in self.hardware_faults:
            await self._record_on_node(node)
            return self._keep_taint(node, f"Its test triggered {_list_faults(self.hardware_faults[name])}.")
        if not await taints.lift(self.cluster, node):
            return self._keep_taint(node, "Its taint changed during its test.")
        self.report.lifted.append(name)
        return f"{name} passed its test, and its taint is lifted."

    def _reason_not_to_test(self, node: Object) -> str | None:
        reasons = {
            "Its taint is someone else's.": not taints.has_our_taint(node),
            "It has a new fault.": _name(node) in self.hardware_faults,
            "Its kernel log was not read.": _name(node) in self.report.unread,
            "It offers no whole GPU to test.": not taints.gpus_of(node),
            "It is not ready.": not is_ready(node),
            "A test runs only with taint=True.": not self.policy.act,
            "Give a test, or remove the taint by hand once the node is repaired.": not self.policy.test,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _keep_taint(self, node: Object, reason: str) -> str:
        self.report.still_tainted[_name(node)] = reason
        return f"{_name(node)} stays tainted. {reason}"

    def _test_probe(self, node: Object, runtime: Object) -> Probe:
        record = taints.TaintRecord.of(node)
        key = record.tainted_at + record.line
        image, command = self.policy.test_image, self.policy.test or ""
        pod = runtime | {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}
        mount = {"name": "shm", "mountPath": "/dev/shm"}
        container = {"volumeMounts": [mount], "resources": {"requests": MINIMAL_RESOURCES["requests"]}}
        return Probe(node, "test", image, command, key, taints.gpus_of(node), container, pod)
