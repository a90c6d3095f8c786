"""The devices, in the order that the collectives rely on.

In the flattened mesh, bit 0 of an index is the half of the chip, and bits 1 to 3 are the chip's x, y and z in a cube of
eight. Two indices that differ in one of these are joined by a wire. A rank's devices are consecutive.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from vllm_ironwood.specs import Deployment

ALL_AXES = ("dp", "tp")


def make_mesh(devices: Sequence[jax.Device], *, dp: int, tp: int) -> Mesh:
    """Arrange the first dp x tp devices, in wiring order, as `dp` attention ranks of `tp` devices."""
    if dp < 1 or tp < 1 or dp * tp > len(devices):
        raise ValueError(
            f"Cannot make {dp} ranks of {tp} from {len(devices)} devices; "
            f"use data and tensor parallel sizes whose product is from 1 to {len(devices)}."
        )
    chosen = sorted(devices, key=_place)[: dp * tp]
    return Mesh(np.array(chosen).reshape(dp, tp), ALL_AXES, axis_types=(AxisType.Auto,) * len(ALL_AXES))


def mesh_for(deployment: Deployment, devices: Sequence[jax.Device]) -> Mesh:
    return make_mesh(devices, dp=deployment.ranks, tp=deployment.layout.tp)


def _place(device: jax.Device) -> tuple[int, ...]:
    """The cube; the host, which holds 2 x 2 x 1 of its chips; the chip; its half."""
    if device.platform != "tpu":
        return (device.id,)
    x, y, z = device.coords
    return (z // 2, y // 2, x // 2, z % 2, y % 2, x % 2, device.core_on_chip)
