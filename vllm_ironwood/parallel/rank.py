"""The devices of one rank. Each computes some heads for all of the rank's tokens, and their results add up.

With several ranks, tokens must travel to the experts anyway, so between layers each device holds a part of the rows.
A single rank keeps all rows on every device: they are then at the experts already, and a small step needs no padding.
Call these inside `shard_map`.
"""

from jax import Array, lax

from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.tiles import PACKED_ROWS

IN_RANK = ("tp",)


def layout_here() -> Layout:
    return Layout(lax.axis_size("dp"), lax.axis_size("tp"))


def own_rows(x: Array) -> Array:
    """Of all the rank's rows, those that this device holds between layers."""
    if not _holds_a_part():
        return x
    rows = len(x) // layout_here().tp
    return lax.dynamic_slice_in_dim(x, lax.axis_index(IN_RANK) * rows, rows)


def all_rows(x: Array, kernels: Kernels) -> Array:
    """The inverse of `own_rows`."""
    return kernels.all_gather(x, axes=IN_RANK) if _holds_a_part() else x


def add_up(partial: Array, kernels: Kernels) -> Array:
    """The own rows of the sum over the rank's devices. Devices that hold the same row get the same bits."""
    layout = layout_here()
    if layout.tp == 1:
        return partial
    if len(partial) % (layout.tp * PACKED_ROWS):  # too few rows to deal out
        return kernels.all_reduce(partial, axes=IN_RANK)
    part = kernels.reduce_scatter(partial, axes=IN_RANK)
    return part if layout.shards_tokens else kernels.all_gather(part, axes=IN_RANK)


def _holds_a_part() -> bool:
    return layout_here().shards_tokens and layout_here().tp > 1
