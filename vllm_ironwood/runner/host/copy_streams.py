"""One kind of block, on its way in one direction. A stream copies one batch at a time, for all ranks at once.

The engine's thread only launches programs. The stream's own thread waits for the devices and does the copying.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.arrays import to_devices
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.copies import ShardedBlock
from vllm_ironwood.runner.host.blocks import Block, Kind


class BlockCopy(NamedTuple):
    block_id: int  # in the pool
    block: Block  # to write, or to fill
    on_moved: Callable[[], None]


def abstract_batch(kind: Kind, shapes: Shapes) -> tuple[Any, list[ShardedBlock]]:
    """The shapes of the programs' `indices` and `blocks`."""
    block = {name: shapes.from_shard(spec, split=0) for name, spec in kind.shard.items()}
    return shapes.array(shapes.deployment.ranks, kind.batch, dtype="int32"), [block] * kind.batch


class CopyStream:
    def __init__(self, kind: Kind, shapes: Shapes, program: Callable) -> None:
        self.kind = kind
        self.program = program
        self.devices = shapes.mesh.devices  # by rank
        self.indices_shape, self.blocks_shape = abstract_batch(kind, shapes)
        self.queues = [deque[BlockCopy]() for _ in shapes.mesh.devices]  # any thread may add to them
        self.thread = ThreadPoolExecutor(1, "ironwood-copy")
        self.copying: Future | None = None

    def take_batch(self) -> list[list[BlockCopy]]:
        return [[queue.popleft() for _ in range(min(len(queue), self.kind.batch))] for queue in self.queues]

    def indices(self, batch: list[list[BlockCopy]]) -> jax.Array:
        by_rank = [[copy.block_id for copy in copies] + [0] * (self.kind.batch - len(copies)) for copies in batch]
        return to_devices(np.array(by_rank, np.int32), self.indices_shape)


class ToHost(CopyStream):
    def advance(self, caches: Caches) -> None:
        if self.copying and self.copying.done():
            self.copying.result()  # raises what the thread met
            self.copying = None
        if not self.copying and any(self.queues):
            batch = self.take_batch()
            self.copying = self.thread.submit(self._fetch, batch, self.program(caches, self.indices(batch)))

    def _fetch(self, batch: list[list[BlockCopy]], blocks: list[ShardedBlock]) -> None:
        wanted = [
            (copy, [_shard_on(devices[holder], block) for holder in self.kind.holders])
            for devices, copies in zip(self.devices, batch, strict=True)
            for copy, block in zip(copies, blocks, strict=False)
        ]
        jax.copy_to_host_async([shards for _, shards in wanted])
        for copy, shards in wanted:
            copy.block.update(self.kind.join(jax.device_get(shards)))
            copy.on_moved()


class ToDevices(CopyStream):
    def __init__(self, kind: Kind, shapes: Shapes, program: Callable) -> None:
        super().__init__(kind, shapes, program)
        zeros = {name: np.zeros(spec.shape, jnp.dtype(spec.dtype)) for name, spec in kind.shard.items()}
        self._blank = [jax.device_put(zeros, device) for device in shapes.mesh.devices.flat]

    def advance(self, caches: Caches) -> Caches:
        """A block counts as moved once its write is launched, since whatever reads it is launched later."""
        if self.copying and self.copying.done():
            batch, blocks = self.copying.result()
            self.copying = None
            caches = self.program(caches, self.indices(batch), blocks)
            for copies in batch:
                for copy in copies:
                    copy.on_moved()
        elif not self.copying and any(self.queues):
            self.copying = self.thread.submit(self._send, self.take_batch())
        return caches

    def _send(self, batch: list[list[BlockCopy]]) -> tuple[list[list[BlockCopy]], list[ShardedBlock]]:
        shards = [list(self._blank) for _ in range(self.kind.batch)]  # by position in the batch, and by device
        for rank, (devices, copies) in enumerate(zip(self.devices, batch, strict=True)):
            for copy, by_device in zip(copies, shards, strict=False):
                own = slice(rank * len(devices), (rank + 1) * len(devices))
                by_device[own] = map(jax.device_put, self.kind.split(copy.block), devices)
        blocks = [jax.tree.map(_assemble, self.blocks_shape[0], *by_device) for by_device in shards]
        return batch, jax.block_until_ready(blocks)


def _shard_on(device: jax.Device, block: ShardedBlock) -> ShardedBlock:
    return {name: next(s.data for s in array.addressable_shards if s.device == device) for name, array in block.items()}


def _assemble(shape: Any, *shards: jax.Array) -> jax.Array:
    return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, list(shards))
