"""The all-reduce for small messages: a butterfly, with half the hops of a reduce-scatter and an all-gather.

There is no grid, and everything is in VMEM. At each step a device swaps its running sum with one neighbour, and both
add the same two numbers, so all devices end with the same bits. The columns are split into parts that take the links in
different orders, which keeps a chip's links busy together.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.collectives import check_device_count
from vllm_ironwood.kernels.barriers import Barrier, meet
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES, MIB

SPILL_BYTES = 4 * MIB


@dataclass(frozen=True)
class Butterfly:
    """An all-reduce in which each part of the columns crosses the chip, and then one link at each step."""

    devices: int
    columns: int

    def __post_init__(self) -> None:
        check_device_count(self.devices)

    @property
    def steps(self) -> int:
        return self.devices.bit_length() - 1

    @property
    def parts(self) -> int:
        return 2 if self.steps > 2 and self.columns % (2 * LANES) == 0 else 1

    def bit(self, step: int, part: int) -> int:
        """What tells a device's index from its partner's."""
        return 1 << (self.steps - step if step and part else step)


def all_reduce(x: Array, *, axes: tuple[str, ...], target: Target) -> Array:
    """See the reference. Partial sums travel in x's dtype, and it expects devices in the order of `reduce_scatter`."""
    butterfly = Butterfly(jax.lax.axis_size(axes), columns=x.shape[1])
    if not butterfly.steps:
        return x
    part = (len(x), x.shape[1] // butterfly.parts)
    return pl.pallas_call(
        functools.partial(_kernel, butterfly=butterfly, axes=axes),
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_shapes=[
            pltpu.VMEM((butterfly.steps, butterfly.parts, *part), x.dtype),
            *[pltpu.SemaphoreType.DMA((butterfly.steps, butterfly.parts))] * 2,
        ],
        compiler_params=pltpu.CompilerParams(
            collective_id=Barrier.ALL_REDUCE,
            vmem_limit_bytes=(2 + butterfly.steps) * x.size * x.dtype.itemsize + SPILL_BYTES,
        ),
        interpret=target.interpret,
        name="all_reduce",
    )(x)


def _kernel(
    x_vmem: Any, sum_vmem: Any, inboxes_vmem: Any, sent: Any, received: Any, *, butterfly: Butterfly, axes: tuple
) -> None:
    device = jax.lax.axis_index(axes)
    width = inboxes_vmem.shape[-1]

    def so_far(step: int, part: int) -> Any:
        return (sum_vmem if step else x_vmem).at[:, pl.ds(part * width, width)]

    def swap(step: int, part: int) -> Any:
        at = step, part
        partner = {axes: device ^ butterfly.bit(step, part)}
        return pltpu.make_async_remote_copy(
            so_far(step, part), inboxes_vmem.at[at], sent.at[at], received.at[at], device_id=partner
        )

    meet([device ^ 1 << step for step in range(butterfly.steps)], axes=axes)
    for part in range(butterfly.parts):
        swap(0, part).start()
    for step in range(butterfly.steps):
        for part in range(butterfly.parts):
            swap(step, part).wait()
            total = so_far(step, part)[...].astype(jnp.float32) + inboxes_vmem[step, part].astype(jnp.float32)
            so_far(step + 1, part)[...] = total.astype(sum_vmem.dtype)
            if step + 1 < butterfly.steps:
                swap(step + 1, part).start()
