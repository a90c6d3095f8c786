"""Context-parallel prefill: how a chunk is sliced over a group of ranks, and the memory that this takes."""

from collections.abc import Sequence

from vllm_ironwood.specs import ITEM_BYTES, Deployment

LENT_TOKENS = 4096  # whose pages the owner sends to its group at once
SLICE_STATES = 12  # a slice's pool, and the states on their way to be chained and back


def slice_tokens(tokens: int, taken: Sequence[int], *, owner: int) -> list[int]:
    """Slice a chunk over ranks that have `taken` tokens of their own, so that the busiest has as few as can be.

    The owner gets at least one, the chunk's last.
    """
    slices = [int(member == owner) for member in range(len(taken))]
    loads = [own + first for own, first in zip(taken, slices, strict=True)]
    members = sorted(range(len(taken)), key=loads.__getitem__)
    total = tokens - 1 + sum(loads)
    while loads[members[-1]] * len(members) > total:  # it is above the level that the others reach
        total -= loads[members.pop()]
    level, extra = divmod(total, len(members))
    for place, member in enumerate(members):
        slices[member] += level + (place < extra) - loads[member]
    return slices


def split_bytes(deployment: Deployment) -> int:
    """A device's further temporaries: one layer's pages of the longest prompt, and copies of the slice's arrays."""
    if deployment.split_ranks == 1:
        return 0
    paged = deployment.paged
    recurrent = deployment.recurrent
    attention = deployment.shard.attention
    lent_pages = deployment.page_table_columns + 2 * LENT_TOKENS // paged.page_tokens
    keys_and_values = 4 * deployment.split_ranks * attention.kv_heads * attention.head_dim  # gathered, and joined
    widths = recurrent.conv_channels + 5 * recurrent.value_width + 3 * attention.heads * attention.head_dim
    return (
        lent_pages * paged.page_bytes // paged.layers
        + deployment.max_tokens * (keys_and_values + widths) * ITEM_BYTES[deployment.dtype]
        + SLICE_STATES * recurrent.key_dim * recurrent.value_width * ITEM_BYTES["float32"]
    )
