"""The GPUs or TPUs that each node of a job asks for."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_konduktor._core.spec.fields import listed

NVIDIA, AMD, TPU, NEURON = "nvidia.com/gpu", "amd.com/gpu", "google.com/tpu", "aws.amazon.com/neuron"
MAX_ALTERNATIVES = 16
FLAT = {1: "1x1", 4: "2x2", 8: "2x4"}
# By GKE's name: the generation's names, and the topology of each size that fits one host.
TPUS = {
    "tpu-v4-podslice": (("v4",), {4: "2x2x1"}),
    "tpu-v5-lite-device": (("v5lite",), FLAT),
    "tpu-v5-lite-podslice": (("v5litepod", "v5e"), FLAT),
    "tpu-v5p-slice": (("v5p",), {4: "2x2x1"}),
    "tpu-v6e-slice": (("v6e",), FLAT),
}


@dataclass(frozen=True)
class Accelerators:
    """Any one of `names`, with the first preferred."""

    names: tuple[str, ...]
    count: int

    @classmethod
    def parse(cls, value: object) -> "Accelerators":
        if isinstance(value, str) and value.startswith("["):  # A list from a template.
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        items = [text for item in listed(value) for text in _spelled(item)]
        if not 0 < len(items) <= MAX_ALTERNATIVES:
            raise ValueError(f"must name from 1 to {MAX_ALTERNATIVES} kinds, such as H100:8")
        kinds = dict.fromkeys(map(_kind, items))
        names, counts = tuple(name for name, _ in kinds), {count for _, count in kinds}
        if len(counts) > 1:
            raise ValueError(
                "has alternatives with different counts, and a pod asks for one. Make them equal"
            )
        if len(resources := set(map(_resource, names))) > 1:
            raise ValueError(
                f"mixes {' and '.join(sorted(resources))}, and a pod asks for one. Keep one maker"
            )
        if resources == {TPU} and len(names) > 1:
            raise ValueError("names several TPUs. Name one")
        return cls(names, counts.pop())

    @property
    def resource(self) -> str:
        return _resource(self.names[0])

    @property
    def topology(self) -> str | None:
        return TPUS.get(self.names[0].lower(), ((), {}))[1].get(self.count)

    @property
    def profiles(self) -> list[str]:
        """As Konduktor's clusters taint their nodes, such as h100-8."""
        return [f"{name.lower()}-{self.count}" for name in self.names]

    def __str__(self) -> str:
        return " or ".join(f"{name}:{self.count}" for name in self.names)


def _spelled(item: object) -> list[str]:
    if isinstance(item, dict):
        return [name if count is None else f"{name}:{count}" for name, count in item.items()]
    return [str(item)]


def _kind(text: str) -> tuple[str, int]:
    if re.search(r"(^|:)\s*\d+ ?[GM]B\+?\s*(:|$)", text, re.I):
        raise ValueError(
            f'is "{text}", a size of memory. Name the GPUs that will do, such as [A100-80GB, H100]'
        )
    match = re.fullmatch(r"([A-Za-z0-9](?:[\w. -]{0,54}[A-Za-z0-9])?)(?: *: *(.*))?", text.strip(), re.A)
    if not match or re.fullmatch(r"[\d.]{1,3}|true|false", match[1], re.I):
        raise ValueError(f'is "{text}". Give a name and a count, such as H100:8')
    name, count = match[1].upper().replace(" ", "-"), "1" if match[2] is None else match[2]
    if not (whole := re.fullmatch(r"([1-9]\d{0,3})(\.0*)?", count, re.A)):
        raise ValueError(
            f'asks for "{count}" GPUs, and Kubernetes gives whole ones. Give 1 or more, or leave the key out'
        )
    return _tpu(name.lower(), int(whole[1])) if name.startswith("TPU") else (name, int(whole[1]))


def _tpu(name: str, count: int) -> tuple[str, int]:
    if sized := re.fullmatch(r"tpu-(v\w+)-(\d+)", name):
        known = next((each for each, (generations, _) in TPUS.items() if sized[1] in generations), None)
        if known is None:
            raise ValueError(
                f'is "{name}", which is not a TPU that Kubernetes is known to offer. Use one such as '
                "tpu-v6e-4, or give the value of GKE's label gke-tpu-accelerator and a count"
            )
        # Google names these two by their cores, of which a chip has two.
        chips = 4 if name in ("tpu-v4-8", "tpu-v5p-8") else int(sized[2])
        name, count = known, count * chips
    if name in TPUS and count not in (sizes := TPUS[name][1]):
        choices = " or ".join(f"{name}:{size}" for size in sizes)
        raise ValueError(
            f"asks for {count} chips, which is not one host. Use {choices}, or a JobSet manifest for a "
            "slice of several hosts"
        )
    return name.upper(), count


def _resource(name: str) -> str:
    for pattern, resource in (
        ("TPU", TPU),
        ("TRAINIUM|INFERENTIA", NEURON),
        (r"MI\d|AMD|INSTINCT|RADEON", AMD),
    ):
        if re.match(pattern, name):
            return resource
    return NVIDIA
