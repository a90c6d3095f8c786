"""Moves the cache of a prefix, which is some pages and the state after them, off a rank or onto it."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from jax.sharding import Mesh

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.host.blocks import Block, kinds_of
from vllm_ironwood.runner.host.copy_streams import BlockCopy, CopyStream, ToDevices, ToHost
from vllm_ironwood.specs import Deployment

type PrefixBlocks = list[Block]  # the pages, and last the state


class BlockIds(NamedTuple):
    """Where a prefix's blocks lie on the devices. Nothing else may write there until they have moved."""

    rank: int
    pages: Sequence[int]
    state_slot: int


class Mover:
    """Any thread may ask for a move. It happens over the next calls of `advance`."""

    def __init__(self, deployment: Deployment, mesh: Mesh, programs: Mapping[str, Callable]) -> None:
        shapes = Shapes(deployment, mesh)
        self._to_host = [ToHost(kind, shapes, programs[f"read_{kind.name}"]) for kind in kinds_of(deployment)]
        self._to_devices = [ToDevices(kind, shapes, programs[f"write_{kind.name}"]) for kind in kinds_of(deployment)]

    def read(self, ids: BlockIds) -> Future[PrefixBlocks]:
        return _move(self._to_host, ids, [{} for _ in range(len(ids.pages) + 1)])

    def write(self, ids: BlockIds, blocks: PrefixBlocks) -> Future[PrefixBlocks]:
        return _move(self._to_devices, ids, blocks)

    def advance(self, caches: Caches) -> Caches:
        """Call it between steps. It never waits."""
        for to_host, to_devices in zip(self._to_host, self._to_devices, strict=True):
            to_host.advance(caches)
            caches = to_devices.advance(caches)
        return caches

    def warm_up(self, caches: Caches) -> Caches:
        """Take the null page and the null state slot to the host and back."""

        def complete(move: Future[PrefixBlocks]) -> PrefixBlocks:
            nonlocal caches
            while not move.done():
                caches = self.advance(caches)
                time.sleep(0.001)
            return move.result()

        null = BlockIds(rank=0, pages=[0], state_slot=0)
        complete(self.write(null, complete(self.read(null))))
        return caches


def _move(streams: Sequence[CopyStream], ids: BlockIds, blocks: PrefixBlocks) -> Future[PrefixBlocks]:
    move = Future[PrefixBlocks]()
    moved = itertools.count(1)

    def on_moved() -> None:
        if next(moved) == len(blocks):
            move.set_result(blocks)

    pages, states = (stream.queues[ids.rank] for stream in streams)
    pages.extend([BlockCopy(page, block, on_moved) for page, block in zip(ids.pages, blocks[:-1], strict=True)])
    states.append(BlockCopy(ids.state_slot, blocks[-1], on_moved))
    return move
