"""The GPUs that each node of a job asks for."""

import re
from dataclasses import dataclass

NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"


@dataclass(frozen=True)
class Accelerators:
    name: str
    count: int

    @classmethod
    def parse(cls, value: object) -> "Accelerators":
        if isinstance(value, dict) and len(value) == 1:
            [(name, count)] = value.items()
            value = name if count is None else f"{name}:{count}"
        if isinstance(value, dict | list):
            raise ValueError("names several kinds, which this version cannot choose between. Name one")
        match = re.fullmatch(
            r"([A-Za-z](?:[\w.-]{0,40}[A-Za-z0-9])?)(?: *: *(.*))?", str(value).strip(), re.A
        )
        if not match:
            raise ValueError(f'is "{value}". Give a name and a count, such as H100:8')
        name, count = match[1].upper(), "1" if match[2] is None else match[2]
        if name.startswith(("TPU", "TRAINIUM", "INFERENTIA")):
            raise ValueError(f'is "{value}", but this version can ask only for NVIDIA and AMD GPUs')
        if not re.fullmatch(r"[1-9]\d{0,3}", count, re.A):
            raise ValueError(f'asks for "{count}" GPUs. Give a whole number above 0, or leave the key out')
        return cls(name, int(count))

    @property
    def resource(self) -> str:
        return AMD if re.match(r"MI\d", self.name) else NVIDIA

    @property
    def profile(self) -> str:
        """As Konduktor's clusters taint their nodes, such as h100-8."""
        return f"{self.name.lower()}-{self.count}"
