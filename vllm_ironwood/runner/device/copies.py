"""The programs that copy blocks out of a pool and into it, as one device runs them.

Each block is an array of its own, so only those that are wanted cross to the host. A rank with fewer blocks than a
batch reads and writes its pool's null entry for the rest.
"""

from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.device.caches import Caches, on_each_device
from vllm_ironwood.runner.host.blocks import Kind

type Shares = dict[str, Array]  # one block of each rank


def read_name(kind: Kind) -> str:
    return f"read_{kind.name}"


def write_name(kind: Kind) -> str:
    return f"write_{kind.name}"


def abstract_batch(kind: Kind, shapes: Shapes) -> tuple[Any, list[Shares]]:
    """The shapes of `indices` and of `blocks`."""
    block = jax.tree.map(lambda spec: on_each_device(spec, shapes), kind.share)
    return shapes.array(kind.deployment.ranks, kind.batch, dtype="int32"), [block] * kind.batch


def read_blocks(caches: Caches, indices: Array, *, kind: Kind) -> list[Shares]:
    pool = getattr(caches, kind.name)
    return [
        {name: lax.dynamic_slice_in_dim(getattr(pool, name), index, 1, axis=1) for name in kind.share}
        for index in indices[lax.axis_index("dp")]
    ]


def write_blocks(caches: Caches, indices: Array, blocks: list[Shares], *, kind: Kind) -> Caches:
    pool = getattr(caches, kind.name)
    for index, block in zip(indices[lax.axis_index("dp")], blocks, strict=True):
        arrays = {name: lax.dynamic_update_slice_in_dim(getattr(pool, name), block[name], index, 1) for name in block}
        pool = replace(pool, **arrays)
    return replace(caches, **{kind.name: pool})
