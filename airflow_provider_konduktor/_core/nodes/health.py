"""Find nodes with GPU faults, take them out of use, and put them back once they pass a test."""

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
from airflow_provider_konduktor._core.nodes.kernel import BOOT, ByJob, FromStore, digest
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions, run_probes, runtime_for_gpus
from airflow_provider_konduktor._core.pods.gpu_faults import APPLICATION, HARDWARE, OTHER, Fault, fault_in
from airflow_provider_konduktor._core.spec.tree import dig

MAX_NAMED = 8
# Whole GPUs, and slices of them.
OF_NVIDIA = "nvidia.com/"
HEADINGS = {
    HARDWARE: "has a hardware fault",
    APPLICATION: "has errors that only need the application to start again",
    OTHER: "has other events, which are no cause to act",
}
SHARED_MEMORY = {"name": "shm", "emptyDir": {"medium": "Memory"}}


@dataclass(frozen=True)
class Policy:
    """`ignore` and `count` have names such as "Xid 63", and overrule the catalogue."""

    act: bool
    max_share: float
    test: str | None
    test_image: str
    ignore: Collection[str] = ()
    count: Collection[str] = ()


@dataclass
class Health:
    """Names of nodes, some with their faults or a reason.

    Attributes:
        faulty: Those with a hardware fault that no earlier run has acted on.
        tainted: By this run. Those that had the taint before are under `lifted` or `still_tainted`.
        held_back: Faulty, and not tainted because too many are.
    """

    healthy: list[str] = field(default_factory=list)
    faulty: dict[str, list[str]] = field(default_factory=dict)
    tainted: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    lifted: list[str] = field(default_factory=list)
    still_tainted: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)


def new_faults(lines: Sequence[str], acted_on: str, policy: Policy) -> dict[Fault, str]:
    """Those since the node last booted, and after the line `acted_on`. Each has its last line's digest."""
    found: dict[Fault, str] = {}
    for line in lines:
        if digest(line) == acted_on or (not fault_in(line) and re.search(BOOT, line)):
            found.clear()
        elif fault := fault_in(line):
            if fault.name in (*policy.ignore, *policy.count):
                fault = replace(fault, blame=OTHER if fault.name in policy.ignore else HARDWARE)
            found.pop(fault, None)
            found[fault] = digest(line)
    return found


async def check_nodes(
    cluster: Cluster, options: ProbeOptions, selector: str, source: ByJob | FromStore, policy: Policy
) -> AsyncGenerator[Note | Health, None]:
    visit = _NodeCheck(cluster, options, source, policy)
    nodes = await _gpu_nodes(cluster, selector)
    yield Note(f"Nodes with NVIDIA GPUs: {len(nodes)}.")
    for step in (visit.read, visit.taint, visit.retest):
        async with aclosing(step(nodes)) as sentences:
            async for sentence in sentences:
                yield Note(sentence)
    yield visit.report


async def _gpu_nodes(cluster: Cluster, selector: str = "") -> list[Object]:
    """A node that has lost all its GPUs still has the resource, with a count of 0."""
    nodes, _ = await cluster.list("Node", "", selector)
    return [
        node
        for node in nodes
        if taints.faulty_taint(node)
        or any(key.startswith(OF_NVIDIA) for key in dig(node, "status", "capacity") or ())
    ]


def _name(node: Object) -> str:
    return str(node["metadata"]["name"])


def _named(faults: Collection[Fault]) -> str:
    return ", ".join(map(str, list(faults)[:MAX_NAMED])) + " and more" * (len(faults) > MAX_NAMED)


class _NodeCheck:
    def __init__(
        self, cluster: Cluster, options: ProbeOptions, source: ByJob | FromStore, policy: Policy
    ) -> None:
        self.report = Health()
        self._cluster = cluster
        self._probe_options = options
        self._source = source
        self._policy = policy
        self._grave: dict[str, dict[Fault, str]] = {}

    async def read(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        report = self.report
        # A store has the lines of a node that no longer answers.
        readable = [each for each in nodes if is_ready(each) or isinstance(self._source, FromStore)]
        readings = await self._source.read(self._cluster, self._probe_options, readable)
        if strangers := sorted(readings.strangers)[:MAX_NAMED]:
            yield f"The store has lines whose node is none of these: {', '.join(strangers)}."
        for node in nodes:
            if (name := _name(node)) in readings.unread:
                report.unread[name] = readings.unread[name]
                yield f"The kernel log of {name} could not be read: {report.unread[name]}"
            elif name not in readings.lines:
                report.skipped.append(name)
                yield f"{name} is skipped: it is not ready."
            else:
                for sentence in self._judge(node, readings.lines[name]):
                    yield sentence

    def _judge(self, node: Object, lines: list[str]) -> list[str]:
        name, found = _name(node), new_faults(lines, taints.TaintRecord.of(node).line, self._policy)
        by_blame = {blame: {f: line for f, line in found.items() if f.blame == blame} for blame in HEADINGS}
        if by_blame[HARDWARE]:
            self._grave[name] = by_blame[HARDWARE]
            self.report.faulty[name] = list(map(str, by_blame[HARDWARE]))[:MAX_NAMED]
        elif not taints.faulty_taint(node):
            self.report.healthy.append(name)
        told = [f"{name} {HEADINGS[blame]}: {_named(each)}." for blame, each in by_blame.items() if each]
        return told or [f"{name} has no new GPU fault."]

    async def taint(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        faulty = [each for each in nodes if _name(each) in self._grave]
        for node in faulty:
            if not self._policy.act:
                yield f"{_name(node)} is left as it is. With taint=True it would be taken out of use."
            elif taints.faulty_taint(node):
                await self._mark(node)
        if self._policy.act and (due := [each for each in faulty if not taints.faulty_taint(each)]):
            limit = await self._taint_within_the_share(due)
            for name in self.report.tainted:
                yield f"{name} is tainted, so no new pod goes there. Those that run there are left."
            for name in self.report.held_back:
                yield f"{name} is not tainted: {limit}"

    async def _mark(self, node: Object, add: bool = False) -> Object:
        found = self._grave[_name(node)]
        return await taints.taint(self._cluster, node, list(found.values())[-1], _named(found), add)

    async def _taint_within_the_share(self, nodes: Sequence[Object]) -> str:
        """It counts again afterwards, since another run may be tainting too. Returns the limit's words."""
        room, limit = await self._room()
        marked: list[tuple[Object, Object]] = []
        for node in nodes:
            if len(marked) >= room:
                self.report.held_back.append(_name(node))
            elif taints.has_our_taint(now := await self._mark(node, add=True)):
                marked.append((node, now))
        room, limit = await self._room() if marked else (0, limit)
        for _ in range(min(-room, len(marked))):
            node, now = marked.pop()
            await taints.lift(self._cluster, now, taints.TaintRecord.of(node).line)
            self.report.held_back.append(_name(node))
        self.report.tainted = [_name(node) for node, _ in marked]
        return limit

    async def _room(self) -> tuple[int, str]:
        """How many more nodes may be tainted."""
        every, share = await _gpu_nodes(self._cluster), self._policy.max_share
        # A product such as 0.29 * 100 falls just short.
        allowed = math.floor(round(share * len(every), 6))
        limit = f"max_share is {share:g}, which allows {allowed} of the {len(every)} GPU nodes."
        return allowed - sum(bool(taints.faulty_taint(each)) for each in every), limit

    async def retest(self, nodes: Sequence[Object]) -> AsyncGenerator[str, None]:
        due, passed, reasons = [], [], self.report.still_tainted
        for node in filter(taints.faulty_taint, nodes):
            if reason := self._reason_not_to_test(node):
                yield self._stays(node, reason)
            else:
                due.append(node)
                yield f"{_name(node)} was tainted for {taints.TaintRecord.of(node).cause}. Its test starts."
        runtime = await runtime_for_gpus(self._cluster) if due else {}
        probes = [self._test(node, runtime) for node in due]
        async with aclosing(run_probes(self._cluster, self._probe_options, probes)) as results:
            async for result in results:
                if result.trouble:
                    yield self._stays(result.probe.node, f"Its test did not pass: {result.trouble}")
                else:
                    passed.append(result.probe.node)
        # A test can exit with 0 and still bring the fault out again.
        readings = await self._source.read(self._cluster, self._probe_options, passed) if passed else None
        for node in passed:
            assert readings is not None
            await self._lift(node, readings.lines.get(_name(node)), readings.unread.get(_name(node)))
            lifted = f"{_name(node)} passed its test, and its taint is lifted."
            yield self._stays(node, reasons[_name(node)]) if _name(node) in reasons else lifted

    async def _lift(self, node: Object, lines: list[str] | None, trouble: str | None) -> None:
        name, report = _name(node), self.report
        self._judge(node, lines or [])
        if lines is None and not trouble:
            report.still_tainted[name] = "It is not ready."
        elif trouble:
            report.unread[name] = trouble
            report.still_tainted[name] = f"Its kernel log could not be read after its test: {trouble}"
        elif name in self._grave:
            await self._mark(node)
            report.still_tainted[name] = f"Its test brought out {_named(self._grave[name])}."
        elif await taints.lift(self._cluster, node):
            report.lifted.append(name)
        else:
            report.still_tainted[name] = "Its taint changed during its test."

    def _reason_not_to_test(self, node: Object) -> str | None:
        name = _name(node)
        reasons = {
            "Its taint is someone else's.": not taints.has_our_taint(node),
            "It has a new fault.": name in self._grave,
            "Its kernel log was not read.": name in self.report.unread,
            "It offers no whole GPU to test.": not taints.gpus_of(node),
            "It is not ready.": not is_ready(node),
            "A test runs only with taint=True.": not self._policy.act,
            "Give a test, or remove the taint by hand once it is mended.": not self._policy.test,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _stays(self, node: Object, reason: str) -> str:
        self.report.still_tainted[_name(node)] = reason
        return f"{_name(node)} stays tainted. {reason}"

    def _test(self, node: Object, runtime: Object) -> Probe:
        policy, record = self._policy, taints.TaintRecord.of(node)
        mount = {"name": SHARED_MEMORY["name"], "mountPath": "/dev/shm"}
        container = {"volumeMounts": [mount], "resources": {"requests": MINIMAL_RESOURCES["requests"]}}
        pod, key = runtime | {"volumes": [SHARED_MEMORY]}, record.tainted_at + record.line
        return Probe(
            node, "test", policy.test_image, policy.test or "", key, taints.gpus_of(node), container, pod
        )
