"""A slice's devices as plain facts. They are enough to choose a layout, plan memory and order a mesh without libtpu."""

import itertools
import re
from dataclasses import dataclass

from vllm_ironwood.specs.chip import CHIPS, ONE_HOST


@dataclass(frozen=True)
class DeviceSpec:
    """The attributes that we read of a TPU's `jax.Device`, under JAX's names."""

    id: int
    device_kind: str
    coords: tuple[int, int, int]  # of the chip
    core_on_chip: int
    platform: str = "tpu"
    num_cores: int = 1  # TensorCores


def describe_slice(topology: str = ONE_HOST) -> list[DeviceSpec]:
    """`topology` is a chip and a grid of them. As on one real host, ids count the core first, then x, y and z."""
    chips = {chip.name: chip for chip in CHIPS}
    name, _, grid = topology.partition(":")
    if name not in chips or not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", grid):
        raise ValueError(f"Cannot describe the topology {topology!r}; one Ironwood host is {ONE_HOST}.")
    chip = chips[name]
    width, height, depth = map(int, f"{grid}x1".split("x")[:3])
    places = itertools.product(range(depth), range(height), range(width), range(chip.devices_per_chip))
    return [DeviceSpec(id, chip.device_kind, (x, y, z), core) for id, (z, y, x, core) in enumerate(places)]
