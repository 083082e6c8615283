"""Tests how NVIDIA's kernel lines are classified, and how a job's diagnosis reports them."""

import pytest

from airflow_provider_konduktor._core.pods.gpu_faults import describe_faults, fault_in
from tests.support.nodes import OFF_THE_BUS, XID_13, XID_48, XID_79

XID, SXID = "[ 912.3] NVRM: Xid (PCI:0018:01:00): ", "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): "
PEERMEM = (
    "nvidia-peermem nv_get_p2p_free_callback:127 ERROR detected invalid context, skipping further processing"
)


@pytest.mark.parametrize(
    ("line", "name", "blame"),
    [
        (XID_79, "Xid 79", "hardware"),
        (XID_48, "Xid 48", "hardware"),
        (XID_13, "Xid 13", "application"),
        ("NVRM: Xid (0000:03:00): 119, Timeout waiting for RPC from GSP", "Xid 119", "hardware"),
        (XID + "94, pid=1, name=python, Contained: SM (0x1)", "Xid 94", "application"),
        (XID + "95, pid=1, name=python, Uncontained: LTC TAG (0x2,0x0)", "Xid 95", "hardware"),
        (XID + "63, pid=1896, Row Remapper: New row marked for remapping", "Xid 63", "other"),
        (XID + "43, pid=1, name=python, Ch 00000008", "Xid 43", "other"),
        (XID + "9999, one of a later driver's", "Xid 9999", "other"),
        (XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x004505c6)", "Xid 149", "hardware"),
        (XID + "145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 00 (0x0000000f)", "Xid 145", "other"),
        (XID + "145, pid=7, name=Fatal, RLW_SRC_TRACK Nonfatal XC0", "Xid 145", "other"),
        (
            XID + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
            "Xid 154",
            "hardware",
        ),
        (
            XID + "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            "Xid 154",
            "other",
        ),
        (SXID + "20034, Fatal, Link 12 LTSSM Fault Up", "SXid 20034", "hardware"),
        (SXID + "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", "SXid 12028", "other"),
        ("NVRM: system has fallen off the bus and is not responding to commands.", "Xid 79", "hardware"),
        (
            "NVRM: Xid (PCI:0000:01:00 GPU-I:01 GPU-CI:02): 48, pid=7, an uncorrectable error",
            "Xid 48",
            "hardware",
        ),
        ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2477)", "RmInitAdapter", "hardware"),
        (PEERMEM, "nvidia-peermem", "hardware"),
    ],
)
def test_a_kernel_line_is_classified_by_nvidias_xid_catalogue(line, name, blame):
    assert (fault_in(line).name, fault_in(line).blame) == (name, blame)


@pytest.mark.parametrize(
    "line",
    [
        "r8169 0000:02:00.0 eth0: RTL8168h/8111h, 00:00:00:00:00:00, XID 541, IRQ 79",
        "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.127.05",
        "nvidia-peermem: module loaded",
        SXID + "24007, Severity 1 Engine instance 12 Sub-engine instance 00",
    ],
)
def test_an_unrelated_kernel_line_is_not_a_fault(line):
    assert fault_in(line) is None


def test_a_hardware_fault_is_named_before_an_applications_and_an_ordinary_error_is_neither():
    assert (
        describe_faults([XID_13, XID_79]) == f"Its log shows a GPU fault, so suspect the node: {OFF_THE_BUS}."
    )
    assert describe_faults([XID_13]).startswith(
        "Its log shows Xid 13 on 0000:cb:00, for which NVIDIA only asks"
    )
    assert describe_faults(["CUDA out of memory", "CUDA error: invalid device ordinal"]) == ""


def test_a_diagnosis_names_a_gpu_fault_from_before_the_last_lines(launch):
    failure = launch(
        "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; seq 99; exit 1"
    ).failure()
    assert failure.summary.endswith("GPU fault, so suspect the node: a memory error that ECC cannot correct.")
    assert failure.last_lines == [str(number) for number in range(70, 100)]
