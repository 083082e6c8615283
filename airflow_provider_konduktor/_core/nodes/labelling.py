"""Label each GPU node that has no recognised GPU label, by running nvidia-smi on it."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.parts import UNPRIVILEGED
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import NAMES, Format
from airflow_provider_konduktor._core.manifests.placement.gpu_names import VENDORS, is_named
from airflow_provider_konduktor._core.manifests.placement.inventory import NodeInfo, gpu_name_of
from airflow_provider_konduktor._core.manifests.probe import MINIMAL_RESOURCES, Probe
from airflow_provider_konduktor._core.monitor.events import Note
from airflow_provider_konduktor._core.nodes.gpu_capacity import is_ready
from airflow_provider_konduktor._core.nodes.probes import ProbeOptions, Result, run_probes, runtime_for_gpus
from airflow_provider_konduktor._core.spec.accelerators import NVIDIA

QUERY = "nvidia-smi --query-gpu=name,memory.total,mig.mode.current --format=csv,noheader,nounits"
# An example is "NVIDIA H100 80GB HBM3, 81559, Disabled". A field that a GPU lacks is printed in brackets.
ANSWER = re.compile(r"([A-Za-z][\w ()./-]{1,80}), (\d{1,9}|\[[^]]*\]), (\w+|\[[^]]*\]|N/A)", re.A)
SHORT_LABEL, PRODUCT_LABEL = "skypilot.co/accelerator", "nvidia.com/gpu.product"
CONTAINER = {
    # The image's CUDA may be newer than the node's driver, which does not matter to nvidia-smi.
    "env": [{"name": "NVIDIA_DISABLE_REQUIRE", "value": "true"}],
    "resources": MINIMAL_RESOURCES,
    "securityContext": UNPRIVILEGED,
}


@dataclass
class Labelling:
    """The result of a run, by node name.

    Attributes:
        labelled: The name of each node's GPU.
        pending: The nodes whose Jobs have not ended yet.
        skipped: Why a node did not need a label, or cannot get one.
        failed: Why a node's GPU could not be identified.
    """

    labelled: dict[str, str] = field(default_factory=dict)
    pending: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def skip(self, name: str, reason: str) -> str:
        """Record that a node is skipped, and return a sentence for the log."""
        self.skipped[name] = reason
        return f"{name} is skipped: {reason}"


async def label_nodes(
    cluster: Cluster, options: ProbeOptions, selector: str, formats: Sequence[Format], image: str, wait: bool
) -> AsyncGenerator[Note | Labelling, None]:
    """Label the GPU nodes that match `selector`. Yield notes for the log, and finally the result."""
    nodes, _ = await cluster.list("Node", "", selector)
    with_gpus = [node for node in nodes if NVIDIA in NodeInfo.of(node).devices]
    unlabelled = [node for node in with_gpus if not gpu_name_of(NodeInfo.of(node).labels, formats)]
    yield Note(f"Nodes with NVIDIA GPUs: {len(with_gpus)}. With no label for them: {len(unlabelled)}.")
    report = Labelling()
    runtime = await runtime_for_gpus(cluster) if unlabelled else {}
    probes = []
    for node in unlabelled:
        if is_ready(node):
            probes.append(Probe(node, "label", image, QUERY, "", 1, CONTAINER, runtime))
        else:
            yield Note(report.skip(node["metadata"]["name"], "it is not ready."))
    report.pending = [probe.node_name for probe in probes]
    async with aclosing(run_probes(cluster, options, probes, wait)) as results:
        async for result in results:
            report.pending.remove(result.probe.node_name)
            yield Note(await _label_node(cluster, result, formats, report))
    for name in report.pending:
        yield Note(f"{name} has a Job that reads its GPU. The next run labels it.")
    yield report


async def _label_node(cluster: Cluster, result: Result, formats: Sequence[Format], report: Labelling) -> str:
    """Label a node from its probe's result, update the report, and return a sentence for the log."""
    name, uid = result.probe.node_name, result.probe.node["metadata"]["uid"]
    answer = next(filter(None, (ANSWER.fullmatch(line.strip()) for line in result.lines)), None)
    node = await cluster.find("Node", "", name)
    if node is None or node["metadata"]["uid"] != uid:
        return report.skip(name, "it has gone.")
    if known := gpu_name_of(NodeInfo.of(node).labels, formats):
        return report.skip(name, f"it was labelled {known} meanwhile.")
    if result.error or not answer:
        output = " / ".join(result.lines[-3:])[:300] or "it printed nothing"
        report.failed[name] = result.error or f"nvidia-smi named no GPU: {output}"
        return f"{name} could not be labelled: {report.failed[name]}"
    product, mebibytes, mig_mode = answer.groups()
    if mig_mode == "Enabled":
        reason = "its GPUs are cut into MIG slices, which NVIDIA's feature discovery can label."
        return report.skip(name, reason)
    labels = labels_for(product, mebibytes, formats)
    with ignore_status(404, 409):
        await cluster.patch("Node", "", name, {"metadata": {"uid": uid, "labels": labels}})
        report.labelled[name] = product
        return f"{name} has {product}, and is labelled {', '.join(f'{k}={v}' for k, v in labels.items())}."
    return report.skip(name, "it has gone.")


def labels_for(product: str, mebibytes: str, formats: Sequence[Format]) -> dict[str, str]:
    """Return the labels for a GPU with this product name and memory.

    If one label format is configured, only that label is set. Otherwise the node gets SkyPilot's label, which
    a job can guess without listing nodes, and NVIDIA's, which is more specific.
    """
    words = re.findall(r"[A-Za-z0-9]+", product)
    needs_size = mebibytes.isdecimal() and not re.search(r"\dGB", product)
    full_name = f"{product} {round(int(mebibytes) / 1024)}GB" if needs_size else product
    fallback = "-".join(word for word in words if word.upper() not in VENDORS).replace("RTX-", "RTX")
    short = max((name for name in NAMES if is_named(name, full_name)), key=len, default=fallback or words[0])
    if len(formats) == 1:
        labels = {formats[0].key: formats[0].spell(short)}
    else:
        labels = {SHORT_LABEL: short.lower(), PRODUCT_LABEL: "-".join(words)}
    return {key: value[:63].rstrip("-") for key, value in labels.items()}
