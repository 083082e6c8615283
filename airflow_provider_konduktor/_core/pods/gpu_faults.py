"""What NVIDIA's driver says in a log, and whether the node or the application is to blame.

An Xid is judged by its immediate action in NVIDIA's catalogue, as that stood in October 2025:
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

HARDWARE, APPLICATION, OTHER = "hardware", "application", "other"
PEERMEM = "nvidia-peermem"

# The GPU needs a reset, or the node a restart or a repair.
OF_HARDWARE = {
    46: "the GPU timed out",
    48: "a memory error that ECC cannot correct",
    54: "the GPU's extra power is not connected",
    62: "a microcontroller of the GPU halted",
    64: "bad memory could not be remapped",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    95: "a memory error that was not contained",
    109: "a context switch timed out",
    110: "a security fault",
    119: "the GPU's firmware did not answer",
    120: "the GPU's firmware failed",
    136: "an NVLink did not come up",
    140: "an ECC error that was not recovered from",
    143: "the GPU could not initialise",
    151: "a key rotation failed",
    155: "an NVLink went down",
    156: "a part of the GPU was retired",
    158: "a fatal timeout",
}
# It is enough to start the application again.
OF_APPLICATIONS = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
# The line itself says how grave these are.
OF_NVLINK_5 = range(144, 151)
RECOVERY_ACTION = 154

# After the address may come a MIG instance, such as " GPU-I:05".
XID = re.compile(r"\b(S?Xid) \((?:PCI:)?([0-9A-Fa-f:.]+)[^)]{0,40}\): 0*(\d{1,6}),(.*)")
# A process can choose its own name, and the driver prints that.
PROCESS = re.compile(r"^ pid=[^,]*, name=.{0,15}?,")
FATAL = re.compile(r"(?<![\w-])Fatal\b")
WITH_NO_NUMBER = (
    # As the driver loads, it reports a lost GPU with no Xid.
    (re.compile(r"NVRM: (?!Xid).*fallen off the bus"), "Xid 79", OF_HARDWARE[79]),
    (re.compile(r"NVRM: .*RmInitAdapter failed"), "RmInitAdapter", "the driver could not start a GPU"),
    (re.compile(rf"{PEERMEM} .*ERROR detected invalid context"), PEERMEM, "GPUDirect RDMA lost its context"),
)
# A job cannot read the kernel's log. CUDA and nvidia-smi tell it of the same faults in these words.
IN_A_JOBS_WORDS = {
    r"uncorrectable ECC error": OF_HARDWARE[48],
    r"uncorrectable NVLink error": OF_HARDWARE[74],
    r"GPU is lost|Unable to determine the device handle for GPU": "a GPU is lost",
    r"GPU requires reset": "a GPU needs a reset",
    r"Error 802: system not yet initialized": "the NVSwitch fabric is not up",
}


@dataclass(frozen=True)
class Fault:
    """`name` is such as "Xid 79", and `device` a PCI address."""

    name: str
    blame: str
    meaning: str = ""
    device: str = ""

    def __str__(self) -> str:
        return (
            self.name + f" on {self.device}" * bool(self.device) + f" ({self.meaning})" * bool(self.meaning)
        )


def fault_in(line: str) -> Fault | None:
    """For a line of the kernel's."""
    if not (found := XID.search(line)):
        named = (
            Fault(name, HARDWARE, meaning) for form, name, meaning in WITH_NO_NUMBER if form.search(line)
        )
        return next(named, None)
    kind, device, code, rest = found[1], found[2], int(found[3]), PROCESS.sub("", found[4])
    if kind == "Xid":
        return Fault(f"Xid {code}", *_judged(code, rest), device)
    if rest.startswith(" Fatal"):
        return Fault(f"SXid {code}", HARDWARE, "a fatal NVSwitch error", device)
    # Its other lines only add data.
    return Fault(f"SXid {code}", OTHER, "", device) if rest.startswith(" Non-fatal") else None


def _judged(code: int, rest: str) -> tuple[str, str]:
    if code in OF_HARDWARE:
        return HARDWARE, OF_HARDWARE[code]
    if code in OF_NVLINK_5 and FATAL.search(rest):
        return HARDWARE, "a fatal NVLink error"
    if code == RECOVERY_ACTION and (action := re.search(r" to 0x0*[1-9a-f]\w* \(([\w ]{1,40})\)", rest)):
        return HARDWARE, f"the driver asks for: {action[1]}"
    return APPLICATION if code in OF_APPLICATIONS else OTHER, ""


def describe_faults(lines: Iterable[str]) -> str:
    """A sentence for a job's diagnosis, or "" if its log shows no GPU fault."""
    mild = ""
    for line in lines:
        fault = fault_in(line)
        said = (meaning for words, meaning in IN_A_JOBS_WORDS.items() if re.search(words, line))
        if grave := fault if fault and fault.blame == HARDWARE else next(said, None):
            return f"Its log shows a GPU fault, so suspect the node: {grave}."
        if fault and fault.blame == APPLICATION:
            mild = mild or f"Its log shows {fault}, for which NVIDIA only asks that the job start again."
    return mild
