"""GPUs' data-sheet figures, for MFU and for planning.

The large ones are the SXM or OAM modules. The cards of 16 to 48 GB reach each other over PCIe, and their
FLOP/s are those with fp32 sums, which a GeForce card halves.
"""

import re
from typing import NamedTuple

from pretrain.errors import UserError, suggest

GIB = 2**30
PCIE_4 = 32e9  # bytes a second, one way, over 16 lanes
PCIE_5 = 64e9


class Device(NamedTuple):
    name: str
    memory: int  # bytes that a process can use
    memory_bandwidth: float  # bytes a second
    link_bandwidth: float  # bytes a second, one way, to the other GPUs of its node
    network_bandwidth: float  # bytes a second, one way, to other nodes, with the usual one adapter a GPU
    bf16_flops: float  # dense, without structured sparsity
    gpus_per_node: int = 8
    host_bandwidth: float = PCIE_5  # bytes a second, one way, to the host's memory


def _card(name: str, gib: int, memory_bandwidth: float, pcie: float, bf16_flops: float) -> Device:
    return Device(name, gib * GIB, memory_bandwidth, pcie, 12.5e9, bf16_flops, host_bandwidth=pcie)


DEVICES = {
    device.name: device
    for device in (
        Device("A100", 79 * GIB, 2.039e12, 300e9, 25e9, 312e12, host_bandwidth=PCIE_4),
        Device("A100-40GB", 39 * GIB, 1.555e12, 300e9, 25e9, 312e12, host_bandwidth=PCIE_4),
        Device("H100", 79 * GIB, 3.35e12, 450e9, 50e9, 989e12),
        Device("H200", 139 * GIB, 4.8e12, 450e9, 50e9, 989e12),
        Device("B200", 178 * GIB, 7.7e12, 900e9, 50e9, 2250e12),
        Device("MI300X", 191 * GIB, 5.3e12, 448e9, 50e9, 1307e12),
        _card("L4", 22, 300e9, PCIE_4, 121e12),
        _card("L40S", 44, 864e9, PCIE_4, 362e12),
        _card("A10", 22, 600e9, PCIE_4, 125e12),
        _card("A40", 44, 696e9, PCIE_4, 150e12),
        _card("RTX-A4000", 15, 448e9, PCIE_4, 77e12),
        _card("RTX-A6000", 47, 768e9, PCIE_4, 155e12),
        _card("RTX-6000-ADA", 47, 960e9, PCIE_4, 364e12),
        _card("RTX-3090", 23, 936e9, PCIE_4, 71e12),
        _card("RTX-4080", 15, 717e9, PCIE_4, 97e12),
        _card("RTX-4090", 23, 1008e9, PCIE_4, 165e12),
        _card("RTX-5080", 15, 960e9, PCIE_5, 113e12),
        _card("RTX-5090", 31, 1792e9, PCIE_5, 210e12),
    )
}


# The MI300X has other fp8 formats than ours.
WITHOUT_FP8 = ("A100", "A100-40GB", "MI300X", "A10", "A40", "RTX-A4000", "RTX-A6000", "RTX-3090")
VARIANTS = {"PCIE", "NVL", "MIG", "LAPTOP", "TI", "SUPER", "D"}  # each has other figures than its namesake


def find_device(name: str) -> Device:
    """The device that the user named, in any letter case, and with or without its hyphens or `RTX`."""

    def bare(text: str) -> str:
        return re.sub(r"[-_ ]|^RTX", "", text.upper())

    for known, device in DEVICES.items():
        if bare(known) == bare(name):
            return device
    raise UserError(f"--device {name} is not a known GPU. {suggest(name.upper(), DEVICES)}")


def recognise(product: str) -> Device | None:
    """The entry for a driver's name, such as "NVIDIA H100 80GB HBM3". Variants and slices have none."""
    words = set(re.findall(r"[A-Z0-9]+", product.upper()))
    if words & VARIANTS:
        return None
    matches = [device for name, device in DEVICES.items() if words.issuperset(name.split("-"))]
    return max(matches, key=lambda device: len(device.name), default=None)
