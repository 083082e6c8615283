"""This module parses amounts of CPU and memory as Konduktor, SkyPilot and Kubernetes write them."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal

MIB, GIB = 1 << 20, 1 << 30
NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
# SkyPilot's GB and MB are binary. Kubernetes's G and M are decimal.
MEMORY_UNITS = {"": GIB, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12} | {
    spelling: 1 << 10 * power
    for power, letter in enumerate("KMGT", 1)
    for spelling in (f"{letter}i", f"{letter}iB", f"{letter}B", f"{letter.lower()}b", f"{letter}b")
}


@dataclass(frozen=True)
class Cpus:
    """A CPU request, which is also the limit unless it was written with a + as in 4+."""

    millicores: int
    limited: bool = True

    @classmethod
    def parse(cls, value: object) -> "Cpus":
        match = re.fullmatch(rf"{NUMBER}(m?)(\+?)", str(value).strip())
        if not match or not Decimal(match[1]):
            raise ValueError(f'is "{value}". Give a number above 0, such as 4, 0.5, 500m, or 4+ for no limit')
        return cls(math.ceil(Decimal(match[1]) * (1 if match[2] else 1000)), limited=not match[3])

    def __str__(self) -> str:
        return f"{self.millicores}m" if self.millicores % 1000 else str(self.millicores // 1000)


@dataclass(frozen=True)
class Memory:
    """A request of `size` bytes, which is also the limit unless it was written with a + as in 16+.

    With `per_cpu`, written as 4x, the size is for each CPU.
    """

    size: int
    limited: bool = True
    per_cpu: bool = False

    @classmethod
    def parse(cls, value: object) -> "Memory":
        match = re.fullmatch(rf"{NUMBER} ?([A-Za-z]*)(\+?)", str(value).strip())
        if not match or not Decimal(match[1]) or match[2] not in (*MEMORY_UNITS, "x"):
            raise ValueError(
                f'is "{value}". Give GiB above 0, such as 16, 16GB, 512Mi, 16+ for no limit, or 4x a CPU'
            )
        size = math.ceil(Decimal(match[1]) * MEMORY_UNITS.get(match[2], GIB))
        return cls(size, limited=not match[3], per_cpu=match[2] == "x")

    def for_cpus(self, cpus: Cpus) -> "Memory":
        """Return the total for this many CPUs."""
        return Memory(self.size * cpus.millicores // 1000, self.limited) if self.per_cpu else self

    def __str__(self) -> str:
        mebibytes = (self.size + MIB - 1) // MIB
        return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
