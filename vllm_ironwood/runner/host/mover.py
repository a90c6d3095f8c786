"""Moves the cache of a prefix, which is some pages and the state after them, off a rank or onto it."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from jax.sharding import Mesh

from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.copies import read_name, write_name
from vllm_ironwood.runner.host.blocks import Block, kinds_of
from vllm_ironwood.runner.host.copy_streams import Inward, Item, Lane, Outward
from vllm_ironwood.specs.deployment import Deployment

type PrefixBlocks = list[Block]  # the pages, and last the state


class BlockIds(NamedTuple):
    """Where a parcel lies on the devices. Nothing else may write there until it has moved."""

    rank: int
    pages: Sequence[int]
    state_slot: int


class Mover:
    """Any thread may ask for a move. It happens over the next calls of `advance`."""

    def __init__(self, deployment: Deployment, mesh: Mesh, programs: Mapping[str, Callable]) -> None:
        self._outward = [Outward(kind, mesh, programs[read_name(kind)]) for kind in kinds_of(deployment)]
        self._inward = [Inward(kind, mesh, programs[write_name(kind)]) for kind in kinds_of(deployment)]

    def read(self, places: BlockIds) -> Future[PrefixBlocks]:
        return _move(self._outward, places, [{} for _ in range(len(places.pages) + 1)])

    def write(self, places: BlockIds, parcel: PrefixBlocks) -> Future[PrefixBlocks]:
        return _move(self._inward, places, parcel)

    def advance(self, caches: Caches) -> Caches:
        """Call it between steps. It never waits."""
        for outward, inward in zip(self._outward, self._inward, strict=True):
            outward.advance(caches)
            caches = inward.advance(caches)
        return caches

    def warm_up(self, caches: Caches) -> Caches:
        """Take the null page and the null slot to the host and back."""

        def complete(move: Future[PrefixBlocks]) -> PrefixBlocks:
            nonlocal caches
            while not move.done():
                caches = self.advance(caches)
                time.sleep(0.001)
            return move.result()

        nowhere = BlockIds(rank=0, pages=[0], state_slot=0)
        complete(self.write(nowhere, complete(self.read(nowhere))))
        return caches


def _move(lanes: Sequence[Lane], places: BlockIds, parcel: PrefixBlocks) -> Future[PrefixBlocks]:
    (pages, states), move, moved = lanes, Future[PrefixBlocks](), itertools.count(1)

    def on_moved() -> None:
        if next(moved) == len(parcel):
            move.set_result(parcel)

    *page_items, state_item = (
        Item(place, block, on_moved) for place, block in zip((*places.pages, places.state_slot), parcel, strict=True)
    )
    pages.queues[places.rank].extend(page_items)
    states.queues[places.rank].append(state_item)
    return move
