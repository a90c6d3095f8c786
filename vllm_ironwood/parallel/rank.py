"""The devices of one rank. Each computes some heads for all of the rank's tokens, and their results add up.

With several ranks, tokens must travel to the experts anyway, so between layers each device holds a shard of them.
A single rank keeps all tokens on every device: they are then at the experts already, and a small step needs no padding.
Call these inside `shard_map`.
"""

from jax import Array, lax

from vllm_ironwood.kernels import Kernels
from vllm_ironwood.specs import PACKED_ROWS, Layout

IN_RANK = ("tp",)


def layout_here() -> Layout:
    return Layout(lax.axis_size("dp"), lax.axis_size("tp"))


def own_tokens(x: Array) -> Array:
    """Of all the rank's tokens, those that this device holds between layers."""
    if not _holds_a_shard():
        return x
    count = len(x) // layout_here().tp
    return lax.dynamic_slice_in_dim(x, lax.axis_index(IN_RANK) * count, count)


def all_tokens(x: Array, kernels: Kernels) -> Array:
    """The inverse of `own_tokens`."""
    return kernels.all_gather(x, axes=IN_RANK) if _holds_a_shard() else x


def add_up(partial: Array, kernels: Kernels) -> Array:
    """`own_tokens` of the sum over the rank's devices. Devices that hold the same token get the same bits."""
    layout = layout_here()
    if layout.tp == 1:
        return partial
    if len(partial) % (layout.tp * PACKED_ROWS):  # too few tokens to scatter
        return kernels.all_reduce(partial, axes=IN_RANK)
    shard = kernels.reduce_scatter(partial, axes=IN_RANK)
    return shard if layout.shards_tokens else kernels.all_gather(shard, axes=IN_RANK)


def _holds_a_shard() -> bool:
    return layout_here().shards_tokens and layout_here().tp > 1
