"""Give a label to each GPU node that has none that we know, from what nvidia-smi says there."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pool import Cluster
from airflow_provider_konduktor._core.manifests.conventions import Object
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
# Such as "NVIDIA H100 80GB HBM3, 81559, Disabled". What a GPU cannot say comes in brackets.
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
    """By node: the GPU's name, or the reason. `pending` are those whose Jobs are still to end."""

    labelled: dict[str, str] = field(default_factory=dict)
    pending: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


async def label_nodes(
    cluster: Cluster, options: ProbeOptions, selector: str, formats: Sequence[Format], image: str, wait: bool
) -> AsyncGenerator[Note | Labelling, None]:
    nodes, _ = await cluster.list("Node", "", selector)
    with_gpus = [node for node in nodes if NVIDIA in NodeInfo.of(node).devices]
    bare = [node for node in with_gpus if not gpu_name_of(NodeInfo.of(node).labels, formats)]
    yield Note(f"Nodes with NVIDIA GPUs: {len(with_gpus)}. With no label for them: {len(bare)}.")
    report, pod = Labelling(), await runtime_for_gpus(cluster) if bare else {}
    probes = [Probe(node, "label", image, QUERY, "", 1, CONTAINER, pod) for node in bare if is_ready(node)]
    for name in (node["metadata"]["name"] for node in bare if not is_ready(node)):
        report.skipped[name] = "it is not ready."
        yield Note(f"{name} is skipped: {report.skipped[name]}")
    report.pending = [probe.node_name for probe in probes]
    async with aclosing(run_probes(cluster, options, probes, wait)) as results:
        async for result in results:
            report.pending.remove(result.probe.node_name)
            yield Note(await _settle(cluster, result, formats, report))
    for name in report.pending:
        yield Note(f"{name} has a Job that reads its GPU. The next run labels it.")
    yield report


async def _settle(cluster: Cluster, result: Result, formats: Sequence[Format], report: Labelling) -> str:
    name, uid = result.probe.node_name, result.probe.node["metadata"]["uid"]
    answer = next(filter(None, (ANSWER.fullmatch(line.strip()) for line in result.lines)), None)
    node = await cluster.find("Node", "", name)
    if node is None or node["metadata"]["uid"] != uid:
        report.skipped[name] = "it has gone."
    elif known := gpu_name_of(NodeInfo.of(node).labels, formats):
        report.skipped[name] = f"it was labelled {known} meanwhile."
    elif result.trouble or not answer:
        said = f"nvidia-smi named no GPU: {' / '.join(result.lines[-3:])[:300] or 'it printed nothing'}"
        report.failed[name] = result.trouble or said
        return f"{name} could not be labelled: {report.failed[name]}"
    elif answer[3] == "Enabled":
        report.skipped[name] = "its GPUs are cut into MIG slices, which NVIDIA's feature discovery can label."
    elif await _patch(cluster, node, labels := labels_for(answer[1], answer[2], formats)):
        report.labelled[name] = answer[1]
        return f"{name} has {answer[1]}, and is labelled {', '.join(f'{k}={v}' for k, v in labels.items())}."
    else:
        report.skipped[name] = "it has gone."
    return f"{name} is skipped: {report.skipped[name]}"


async def _patch(cluster: Cluster, node: Object, labels: dict[str, str]) -> bool:
    patch = {"metadata": {"uid": node["metadata"]["uid"], "labels": labels}}
    try:
        await cluster.patch("Node", "", node["metadata"]["name"], patch)
    except ApiError as error:
        if error.status not in (404, 409):
            raise
        return False
    return True


def labels_for(product: str, mebibytes: str, formats: Sequence[Format]) -> dict[str, str]:
    """SkyPilot's label, which a job that cannot list nodes can guess, and NVIDIA's, which tells more."""
    words = re.findall(r"[A-Za-z0-9]+", product)
    unsized = mebibytes.isdecimal() and not re.search(r"\dGB", product)
    sized = f"{product} {round(int(mebibytes) / 1024)}GB" if unsized else product
    unknown = "-".join(word for word in words if word.upper() not in VENDORS).replace("RTX-", "RTX")
    short = max((name for name in NAMES if is_named(name, sized)), key=len, default=unknown or words[0])
    if len(formats) == 1:
        labels = {formats[0].key: formats[0].spell(short)}
    else:
        labels = {SHORT_LABEL: short.lower(), PRODUCT_LABEL: "-".join(words)}
    return {key: value[:63].rstrip("-") for key, value in labels.items()}
