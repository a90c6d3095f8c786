"""One kind of block, on its way in one direction. A lane moves a batch for all ranks at once, and one at a time.

The engine's thread only launches programs. The lane's own thread waits for the devices and does the copying.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.arrays import to_devices
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.copies import Shares, abstract_batch
from vllm_ironwood.runner.host.blocks import Block, Kind


class Item(NamedTuple):
    place: int  # in the pool
    block: Block  # to write, or to fill
    on_moved: Callable[[], None]


class Lane:
    def __init__(self, kind: Kind, mesh: Mesh, program: Callable) -> None:
        self.kind, self.program, self.devices = kind, program, mesh.devices  # by rank
        self.indices_shape, (self.block_shape, *_) = abstract_batch(kind, Shapes(kind.deployment, mesh))
        self.queues = [deque[Item]() for _ in mesh.devices]  # any thread may add to them
        self.thread = ThreadPoolExecutor(1, "ironwood-lane")
        self.copying: Future | None = None

    def take_batch(self) -> list[list[Item]]:
        return [[queue.popleft() for _ in range(min(len(queue), self.kind.batch))] for queue in self.queues]

    def indices(self, batch: list[list[Item]]) -> jax.Array:
        rows = [[item.place for item in items] + [0] * (self.kind.batch - len(items)) for items in batch]
        return to_devices(np.array(rows, np.int32), self.indices_shape)


class Outward(Lane):
    def advance(self, caches: Caches) -> None:
        if self.copying and self.copying.done():
            self.copying.result()  # raises what the thread met
            self.copying = None
        if not self.copying and any(self.queues):
            batch = self.take_batch()
            self.copying = self.thread.submit(self._fetch, batch, self.program(caches, self.indices(batch)))

    def _fetch(self, batch: list[list[Item]], blocks: list[Shares]) -> None:
        wanted = [
            (item, [_share_on(devices[holder], block) for holder in self.kind.holders])
            for devices, items in zip(self.devices, batch, strict=True)
            for item, block in zip(items, blocks, strict=False)
        ]
        jax.copy_to_host_async([shares for _, shares in wanted])
        for item, shares in wanted:
            item.block.update(self.kind.join(jax.device_get(shares)))
            item.on_moved()


class Inward(Lane):
    def __init__(self, kind: Kind, mesh: Mesh, program: Callable) -> None:
        super().__init__(kind, mesh, program)
        zeros = {name: np.zeros(spec.shape, jnp.dtype(spec.dtype)) for name, spec in kind.share.items()}
        self._blank = [jax.device_put(zeros, device) for device in mesh.devices.flat]

    def advance(self, caches: Caches) -> Caches:
        """A block counts as moved once its write is launched, since whatever reads it is launched later."""
        if self.copying and self.copying.done():
            (batch, blocks), self.copying = self.copying.result(), None
            caches = self.program(caches, self.indices(batch), blocks)
            for items in batch:
                for item in items:
                    item.on_moved()
        elif not self.copying and any(self.queues):
            self.copying = self.thread.submit(self._send, self.take_batch())
        return caches

    def _send(self, batch: list[list[Item]]) -> tuple[list[list[Item]], list[Shares]]:
        shares = [list(self._blank) for _ in range(self.kind.batch)]  # by place in the batch, and by device
        for rank, (devices, items) in enumerate(zip(self.devices, batch, strict=True)):
            for item, by_device in zip(items, shares, strict=False):
                own = slice(rank * len(devices), (rank + 1) * len(devices))
                by_device[own] = map(jax.device_put, self.kind.split(item.block), devices)
        blocks = [jax.tree.map(_assemble, self.block_shape, *by_device) for by_device in shares]
        return batch, jax.block_until_ready(blocks)


def _share_on(device: jax.Device, block: Shares) -> Shares:
    return {name: next(s.data for s in array.addressable_shards if s.device == device) for name, array in block.items()}


def _assemble(shape: Any, *shares: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, list(shares))
