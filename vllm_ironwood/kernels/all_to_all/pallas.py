"""The ragged all-to-all by remote DMA, from HBM to HBM. Only rows that are in a run cross a link.

There is no grid. A device starts one DMA for each tile of rows, and then waits for as many as it sent and is due. The
hardware routes them. Each device begins with another receiver, so that no link gets all of the first tiles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.all_to_all.reference import starts
from vllm_ironwood.kernels.barriers import Barrier, meet
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import PACKED_ROWS


def all_to_all(x: Array, *, counts: Array, rows: int, axes: tuple[str, ...], target: Target) -> Array:
    """See the reference."""
    device = lax.axis_index(axes)
    tiles = counts // PACKED_ROWS
    runs = jnp.stack([tiles[device], starts(tiles[device]), starts(tiles)[device]])
    totals = jnp.stack([tiles[device].sum(), tiles[:, device].sum()])
    return pl.pallas_call(
        functools.partial(_kernel, axes=axes),
        out_shape=jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype),
        in_specs=[pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pltpu.SMEM, pl.ANY)],
        out_specs=pl.BlockSpec(memory_space=pl.ANY),
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        compiler_params=pltpu.CompilerParams(collective_id=Barrier.ALL_TO_ALL),
        interpret=target.interpret,
        name="all_to_all",
    )(runs, totals, x)


def _kernel(
    runs_smem: Any, totals_smem: Any, x_hbm: Any, out_hbm: Any, sent: Any, received: Any, *, axes: tuple
) -> None:
    device = lax.axis_index(axes)
    devices = lax.axis_size(axes)

    def tile(array_hbm: Any, index: Any) -> Any:
        return array_hbm.at[pl.ds(pl.multiple_of(index * PACKED_ROWS, PACKED_ROWS), PACKED_ROWS)]

    def copy(here: Any = 0, there: Any = 0, receiver: Any = device) -> Any:
        source, destination = tile(x_hbm, here), tile(out_hbm, there)
        return pltpu.make_async_remote_copy(source, destination, sent, received, device_id={axes: receiver})

    # A device may be due nothing from here, and run ahead. It can do so only once all devices are in this call.
    meet([(device + offset) % devices for offset in range(1, devices)], axes=axes)

    @pl.loop(1, devices + 1)
    def _(offset: Array) -> None:
        receiver = lax.rem(device + offset, devices)
        count, here, there = (runs_smem[field, receiver] for field in range(3))
        pl.loop(0, count)(lambda index: copy(here + index, there + index, receiver).start())

    pl.loop(0, totals_smem[0])(lambda _: copy().wait_send())
    pl.loop(0, totals_smem[1])(lambda _: copy().wait_recv())
