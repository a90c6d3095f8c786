"""The reduce-scatter by remote DMA: across each chip first, then along its links, several at once.

There is no grid. Micro-batches of rows flow through the relays of a `Tree`, one relay further at each
step of a loop, so that HBM, the crossing of the chip and both links are busy together. Each relay has two buffers.
A relay may refill a buffer of its inbox on the neighbour only when the neighbour has signalled that it is free.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.barriers import Barrier, meet
from vllm_ironwood.kernels.reduce_scatter.tree import BUFFERS, Tree, micro_batch_rows, vmem_bytes
from vllm_ironwood.kernels.target import IRONWOOD, Target
from vllm_ironwood.specs import MIB

SPILL_BYTES = 4 * MIB


def reduce_scatter(
    x: Array, *, axes: str | tuple[str, ...], collective_id: int | None = None, target: Target = IRONWOOD
) -> Array:
    """Sum x, [devices * rows, ..., columns], over the mesh `axes`, and return this device's [rows, ..., columns].

    Call it inside `shard_map`. Devices are counted along `axes`, the last one fastest, and are a power of two up to 64.
    Rows are a multiple of 16, and columns of 128. Partial sums travel in x's type. Any order of devices is right, and
    that of `tree.py` is fastest. Calls over different axes need different values of Pallas's `collective_id`: the
    default is 2 for one axis and 1 for several, and other kernels here take 3 and 4.

    >>> mesh = jax.make_mesh((2,), ("model",))
    >>> @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P("model"), check_vma=False)
    ... def add_up(x):
    ...     return reduce_scatter(x, axes="model", target=INTERPRETER)
    >>> jax.jit(add_up)(jnp.ones((32, 128))).shape
    (32, 128)
    """
    axes = (axes,) if isinstance(axes, str) else tuple(axes)
    if collective_id is None:
        collective_id = Barrier.REDUCE_SCATTER if len(axes) > 1 else Barrier.REDUCE_SCATTER_IN_RANK
    tree = Tree(jax.lax.axis_size(axes))
    if x.shape[0] % tree.devices:
        raise ValueError(f"Cannot split the {len(x)} rows of `x` over {tree.devices} devices; pad them to a multiple.")
    if tree.devices == 1:
        return x
    shard = (x.shape[0] // tree.devices, *x.shape[1:])
    micro_batch = (micro_batch_rows(tree, shard, x.dtype.itemsize, target.chip), *shard[1:])
    return pl.pallas_call(
        functools.partial(_kernel, tree=tree, axes=axes),
        out_shape=jax.ShapeDtypeStruct(shard, x.dtype),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(memory_space=pl.ANY),
        scratch_shapes=[
            pltpu.VMEM((tree.devices // 2, BUFFERS, *micro_batch), x.dtype),
            pltpu.VMEM((tree.devices - 1, BUFFERS, *micro_batch), x.dtype),
            *[pltpu.SemaphoreType.DMA((tree.devices, BUFFERS))] * 3,
            pltpu.SemaphoreType.REGULAR((tree.devices,)),
        ],
        compiler_params=pltpu.CompilerParams(
            collective_id=collective_id,
            vmem_limit_bytes=vmem_bytes(tree, micro_batch, x.dtype.itemsize) + SPILL_BYTES,
        ),
        interpret=target.interpret,
        name="reduce_scatter",
    )(x)


def _kernel(*refs: Any, tree: Tree, axes: tuple[str, ...]) -> None:
    relays = _Relays(tree, axes, jax.lax.axis_index(axes), *refs)
    # Lower levels go first: their sends keep the links full while the higher ones wait for what is on them.
    order = sorted(range(tree.devices), key=lambda relay: (tree.level(relay), tree.delay(relay)))
    meet([tree.neighbour(relays.device, level) for level in range(tree.levels)], axes=axes)

    @pl.loop(0, relays.batches + tree.levels + 1)
    def _(step: Array) -> None:
        for relay in order:
            relays.if_real(step - tree.delay(relay), relays.pass_on, relay)
        for relay in order:
            relays.if_real(step - tree.delay(relay) - 1, relays.finish_send, relay)
            if tree.children(relay):
                relays.if_real(step - tree.delay(relay) + 1, relays.start_load, relay)


@dataclass(frozen=True)
class _Relays:
    """One device's relays. The semaphores are indexed by relay, and those of DMAs by buffer as well."""

    tree: Tree
    axes: tuple[str, ...]
    device: Array  # i32[]
    x_hbm: Any  # [devices * rows, ...]
    out_hbm: Any  # [rows, ...]
    sums_vmem: Any  # [devices / 2, buffers, micro-batch rows, ...]: an even relay's own rows, then its sum
    inboxes_vmem: Any  # [devices - 1, buffers, micro-batch rows, ...]: what the neighbours' relays from 1 on have sent
    loaded: Any
    sent: Any
    received: Any
    freed: Any

    @property
    def batch_rows(self) -> int:
        return self.sums_vmem.shape[2]

    @property
    def batches(self) -> int:
        return self.out_hbm.shape[0] // self.batch_rows

    def if_real(self, batch: Array, action: Any, relay: int) -> None:
        pl.when((batch >= 0) & (batch < self.batches))(lambda: action(relay, batch))

    def start_load(self, relay: int, batch: Array) -> None:
        self._load(relay, batch).start()

    def pass_on(self, relay: int, batch: Array) -> None:
        if self.tree.children(relay):
            self._add(relay, batch)
        if relay:
            pl.when(batch >= BUFFERS)(lambda: pl.semaphore_wait(self.freed.at[relay]))
        self._send(relay, batch).start()

    def finish_send(self, relay: int, batch: Array) -> None:
        if relay:
            self._send(relay, batch).wait_send()
        else:
            self._send(relay, batch).wait()

    def _add(self, relay: int, batch: Array) -> None:
        children = self.tree.children(relay)
        self._load(relay, batch).wait()
        for child in children:
            self._send(child, batch).wait_recv()

        sum_vmem = self._sum(relay, batch)
        total = sum_vmem[...].astype(jnp.float32)
        for child in children:
            total += self._inbox(child, batch)[...].astype(jnp.float32)
        sum_vmem[...] = total.astype(sum_vmem.dtype)

        @pl.when(batch + BUFFERS < self.batches)
        def _() -> None:
            for child in children:
                pl.semaphore_signal(self.freed.at[child], device_id=self._neighbour(self.tree.level(child)))

    def _load(self, relay: int, batch: Array) -> Any:
        loaded = self.loaded.at[relay, batch % BUFFERS]
        return pltpu.make_async_copy(self._own_rows(relay, batch), self._sum(relay, batch), loaded)

    def _send(self, relay: int, batch: Array) -> Any:
        source = self._sum(relay, batch) if self.tree.children(relay) else self._own_rows(relay, batch)
        sent = self.sent.at[relay, batch % BUFFERS]
        received = self.received.at[relay, batch % BUFFERS]
        if relay == 0:
            return pltpu.make_async_copy(source, self._rows(self.out_hbm, batch), sent)
        neighbour = self._neighbour(self.tree.level(relay))
        return pltpu.make_async_remote_copy(source, self._inbox(relay, batch), sent, received, device_id=neighbour)

    def _own_rows(self, relay: int, batch: Array) -> Any:
        return self._rows(self.x_hbm, self.tree.destination(self.device, relay) * self.batches + batch)

    def _rows(self, array_hbm: Any, batch: Array) -> Any:
        return array_hbm.at[pl.ds(pl.multiple_of(batch * self.batch_rows, self.batch_rows), self.batch_rows)]

    def _sum(self, relay: int, batch: Array) -> Any:
        return self.sums_vmem.at[relay // 2, batch % BUFFERS]

    def _inbox(self, relay: int, batch: Array) -> Any:
        return self.inboxes_vmem.at[relay - 1, batch % BUFFERS]

    def _neighbour(self, level: int) -> dict[tuple[str, ...], Array]:
        return {self.axes: self.tree.neighbour(self.device, level)}
