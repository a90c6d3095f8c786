"""The accelerators that we compile for. Every figure is per device; an Ironwood chip is two devices."""

from dataclasses import dataclass

MIB = 2**20
GIB = 2**30
ONE_HOST = "tpu7x:2x2x1"  # the topology of one Ironwood host


@dataclass(frozen=True)
class Chip:
    """Figures come from JAX's `pltpu.get_tpu_info_for_chip`, unless a comment names another source."""

    name: str  # as a topology starts: tpu7x:2x2x1
    device_kind: str  # as JAX reports it
    devices_per_chip: int
    hbm_bytes: int  # what libtpu lets a program use
    hbm_bytes_per_second: float
    vmem_bytes: int
    smem_bytes: int
    sparse_cores: int
    subcores: int  # of each SparseCore
    subcore_vmem_bytes: int
    bf16_flops_per_second: float
    fp8_flops_per_second: float
    link_bytes_per_second: float  # each way on one chip-to-chip link: Google's total per chip, over its links


TPU7X = Chip(
    name="tpu7x",
    device_kind="TPU7x",
    devices_per_chip=2,
    hbm_bytes=int(94.75 * GIB),
    hbm_bytes_per_second=3.7e12,
    vmem_bytes=64 * MIB,
    smem_bytes=1 * MIB,
    sparse_cores=2,
    subcores=16,
    subcore_vmem_bytes=MIB // 2,
    bf16_flops_per_second=1.155e15,
    fp8_flops_per_second=2.3e15,
    link_bytes_per_second=100e9,
)

V6E = Chip(
    name="v6e",
    device_kind="TPU v6 lite",
    devices_per_chip=1,
    hbm_bytes=int(31.24 * GIB),
    hbm_bytes_per_second=1.64e12,
    vmem_bytes=128 * MIB,
    smem_bytes=1 * MIB,
    sparse_cores=0,  # it has two, with registers half as wide as our kernel needs
    subcores=16,
    subcore_vmem_bytes=MIB // 4,
    bf16_flops_per_second=9.2e14,
    fp8_flops_per_second=9.2e14,
    link_bytes_per_second=100e9,
)

CHIPS = (TPU7X, V6E)
