import pytest

from airflow_provider_konduktor._core.manifests.placement.gpu_labels import FORMATS, NAMES
from airflow_provider_konduktor._core.manifests.placement.gpu_names import is_named


@pytest.mark.parametrize(
    ("wanted", "right", "wrong"),
    [
        ("L4", "l4 nvidia-l4 NVIDIA-L4", "NVIDIA-L40S l40 L40S"),
        ("L40", "NVIDIA-L40", "NVIDIA-L40S nvidia-l4"),
        ("a10", "NVIDIA-A10 a10", "a100 NVIDIA-A10G NVIDIA-A100-SXM4-40GB"),
        ("T4", "Tesla-T4 nvidia-tesla-t4", "t4g Tesla-T4-SHARED"),
        (
            "H100",
            "nvidia-h100-80gb nvidia-h100-mega-80gb NVIDIA-H100-PCIe H100_NVLINK_80GB",
            "h200 NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
        ),
        ("H100-MEGA-80GB", "nvidia-h100-mega-80gb", "nvidia-h100-80gb"),
        ("H100-SXM", "NVIDIA-H100-80GB-HBM3 H100_NVLINK_80GB", "NVIDIA-H100-PCIe NVIDIA-H100-NVL"),
        ("H100-80GB", "h100 NVIDIA-H100-80GB-HBM3", "a100-80gb"),
        ("H200", "nvidia-h200-141gb", "NVIDIA-GH200-480GB"),
        ("B200", "NVIDIA-B200", "nvidia-gb200"),
        ("A100", "nvidia-tesla-a100 nvidia-a100-80gb A100_NVLINK", "NVIDIA-RTX-A1000 a10"),
        (
            "A100-80GB",
            "NVIDIA-A100-80GB-PCIe NVIDIA-A100-SXM4-80GB A100_NVLINK_80GB",
            "nvidia-tesla-a100 NVIDIA-A100-SXM4-40GB a100",
        ),
        ("A100-40GB", "nvidia-tesla-a100 A100_PCIE_40GB", "nvidia-a100-80gb"),
        ("RTX4090", "NVIDIA-GeForce-RTX-4090 rtx4090", "NVIDIA-GeForce-RTX-4080"),
        ("RTX3080", "NVIDIA-GeForce-RTX-3080", "NVIDIA-GeForce-RTX-3080-Ti rtx3080ti"),
        ("RTX6000-Ada", "NVIDIA-RTX-6000-Ada-Generation", "Quadro-RTX-6000 nvidia-rtx-pro-6000"),
        ("RTX-PRO-6000", "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "NVIDIA-RTX-A6000"),
        ("MI325X", "AMD_Instinct_MI325_OAM mi325x", "AMD_Instinct_MI300X"),
        ("MI300", "AMD_Instinct_MI300X_OAM", "AMD_Instinct_MI300A"),
        ("Z900", "NVIDIA-Z900-288GB z900", "z9000 NVIDIA-Z90"),
        ("T4-SHARED", "Tesla-T4-SHARED", "Tesla-T4"),
    ],
)
def test_a_name_matches_its_own_gpu_in_any_spelling_and_no_other(wanted, right, wrong):
    assert [label for label in f"{right} {wrong}".split() if is_named(wanted, label)] == right.split()


def test_no_two_gpu_models_share_a_guessed_label_value():
    models = [name for name in NAMES if "-" not in name]
    for each in FORMATS:
        guesses = [value for name in models for value in each.guesses(name)]
        assert len(guesses) == len(set(guesses)) >= len(models)
