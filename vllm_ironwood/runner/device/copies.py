"""The programs that copy blocks out of a pool and into it, as one device runs them.

Each block is an array of its own, so only those that are wanted cross to the host. A rank with fewer blocks than a
batch reads and writes its pool's null entry for the rest.
"""

from collections.abc import Collection
from dataclasses import replace

from jax import Array, lax

from vllm_ironwood.runner.device.caches import Caches

type ShardedBlock = dict[str, Array]  # one block of each rank, by the names of the pool's arrays


def read_blocks(caches: Caches, indices: Array, *, pool_name: str, names: Collection[str]) -> list[ShardedBlock]:
    pool = getattr(caches, pool_name)
    return [
        {name: lax.dynamic_slice_in_dim(getattr(pool, name), index, 1, axis=1) for name in names}
        for index in indices[lax.axis_index("dp")]
    ]


def write_blocks(caches: Caches, indices: Array, blocks: list[ShardedBlock], *, pool_name: str) -> Caches:
    pool = getattr(caches, pool_name)
    for index, block in zip(indices[lax.axis_index("dp")], blocks, strict=True):
        arrays = {name: lax.dynamic_update_slice_in_dim(getattr(pool, name), block[name], index, 1) for name in block}
        pool = replace(pool, **arrays)
    return replace(caches, **{pool_name: pool})
