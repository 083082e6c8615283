"""Find NVIDIA GPU faults in log lines, and decide whether the node or the application is to blame.

An Xid is classified by its immediate action in NVIDIA's catalogue, as of October 2025:
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

HARDWARE, APPLICATION, OTHER = "hardware", "application", "other"
PEERMEM = "nvidia-peermem"

# After these, the GPU needs a reset, or the node needs a restart or a repair.
HARDWARE_XIDS = {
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
# After these, it is enough to restart the application.
APPLICATION_XIDS = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
}
# For these, the log line itself says whether the error is fatal.
NVLINK_5_XIDS = range(144, 151)
RECOVERY_ACTION_XID = 154

# A MIG instance, such as " GPU-I:05", may follow the PCI address.
XID = re.compile(r"\b(S?Xid) \((?:PCI:)?([0-9A-Fa-f:.]+)[^)]{0,40}\): 0*(\d{1,6}),(.*)")
# A process can choose its own name, which the driver prints. The name must not be read as a fault.
PROCESS = re.compile(r"^ pid=[^,]*, name=.{0,15}?,")
FATAL = re.compile(r"(?<![\w-])Fatal\b")
FAULTS_WITHOUT_XID = (
    # As the driver loads, it reports a lost GPU with no Xid.
    (re.compile(r"NVRM: (?!Xid).*fallen off the bus"), "Xid 79", HARDWARE_XIDS[79]),
    (re.compile(r"NVRM: .*RmInitAdapter failed"), "RmInitAdapter", "the driver could not start a GPU"),
    (re.compile(rf"{PEERMEM} .*ERROR detected invalid context"), PEERMEM, "GPUDirect RDMA lost its context"),
)
# A job cannot read the kernel log. CUDA and nvidia-smi report the same faults to it with these messages.
CUDA_ERRORS = {
    r"uncorrectable ECC error": HARDWARE_XIDS[48],
    r"uncorrectable NVLink error": HARDWARE_XIDS[74],
    r"GPU is lost|Unable to determine the device handle for GPU": "a GPU is lost",
    r"GPU requires reset": "a GPU needs a reset",
    r"Error 802: system not yet initialized": "the NVSwitch fabric is not up",
}


@dataclass(frozen=True)
class GpuFault:
    """One GPU fault.

    Attributes:
        name: The fault's name, such as "Xid 79".
        blame: HARDWARE, APPLICATION or OTHER.
        device: The GPU's PCI address, if the line gives it.
    """

    name: str
    blame: str
    meaning: str = ""
    device: str = ""

    def __str__(self) -> str:
        text = f"{self.name} on {self.device}" if self.device else self.name
        return f"{text} ({self.meaning})" if self.meaning else text


def fault_in(line: str) -> GpuFault | None:
    """Return the fault that a kernel log line reports, or None."""
    if not (match := XID.search(line)):
        for pattern, name, meaning in FAULTS_WITHOUT_XID:
            if pattern.search(line):
                return GpuFault(name, HARDWARE, meaning)
        return None
    kind, device, code = match[1], match[2], int(match[3])
    rest = PROCESS.sub("", match[4])
    if kind == "Xid":
        return GpuFault(f"Xid {code}", *_classify_xid(code, rest), device)
    if rest.startswith(" Fatal"):
        return GpuFault(f"SXid {code}", HARDWARE, "a fatal NVSwitch error", device)
    # An SXid line that says neither Fatal nor Non-fatal only adds data to an earlier one.
    return GpuFault(f"SXid {code}", OTHER, "", device) if rest.startswith(" Non-fatal") else None


def _classify_xid(code: int, rest: str) -> tuple[str, str]:
    """Return an Xid's blame and meaning. `rest` is the text after its number."""
    if code in HARDWARE_XIDS:
        return HARDWARE, HARDWARE_XIDS[code]
    if code in NVLINK_5_XIDS and FATAL.search(rest):
        return HARDWARE, "a fatal NVLink error"
    if code == RECOVERY_ACTION_XID and (action := re.search(r" to 0x0*[1-9a-f]\w* \(([\w ]{1,40})\)", rest)):
        return HARDWARE, f"the driver asks for: {action[1]}"
    return APPLICATION if code in APPLICATION_XIDS else OTHER, ""


def _hardware_fault(line: str) -> GpuFault | str | None:
    if (fault := fault_in(line)) and fault.blame == HARDWARE:
        return fault
    return next((text for pattern, text in CUDA_ERRORS.items() if re.search(pattern, line)), None)


def has_hardware_fault(lines: Iterable[str]) -> bool:
    return any(map(_hardware_fault, lines))


def describe_faults(lines: Iterable[str]) -> str:
    """Return a sentence about the worst GPU fault in a job's log, or "" if the log shows none."""
    advice = ""
    for line in lines:
        if hardware_fault := _hardware_fault(line):
            return f"Its log shows a GPU fault, so suspect the node: {hardware_fault}."
        if (fault := fault_in(line)) and fault.blame == APPLICATION and not advice:
            advice = f"Its log shows {fault}, for which NVIDIA only asks that the job start again."
    return advice
