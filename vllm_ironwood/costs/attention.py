"""Tile sizes for the paged attention kernel, and the work that it does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_ironwood.specs import ITEM_BYTES, LANES, PACKED_ROWS, Chip, PagedLayout

MATRIX_SIDE = 256
PAGE_TOKENS = (128, 256, 512, 1024)

# Filling and draining the matrix units costs a few hundred cycles per step, so steps are as large as compile time
# allows. These are the scores in a prefill step and the keys in a decode step, at most.
STEP_SCORES = {"bfloat16": 4096 * 1024, "float32": 1024 * 512}
BLOCK_KEYS = {"bfloat16": 8192, "float32": 1024}
WIDEST_STEP = 2048
# A prefill span costs a whole tile however few tokens it has, and smaller tiles make smaller steps.
TILE_TOKENS = 128


@dataclass(frozen=True)
class AttentionTiles:
    tile_tokens: int  # queries that are in VMEM together
    block_keys: int  # keys, with their values, in one buffer
    decode_keys: tuple[int, ...]  # the sizes of a decode step, ascending to `block_keys`
    prefill_keys: tuple[int, ...]  # the sizes of a prefill step, ascending powers of two
    chunk_heads: int  # the query heads in one prefill matmul
    vmem_bytes: int


def attention_tiles(chip: Chip, layout: PagedLayout, *, q_heads: int, tokens: int, dtype: str) -> AttentionTiles:
    """Tiles for a bucket of `tokens` whose activations are of `dtype`."""
    _check(layout, q_heads=q_heads, tokens=tokens, dtype=dtype)
    group = q_heads // layout.kv_heads
    # Of VMEM, each of the stream's three buffers takes an eighth, and a tile of queries a 32nd. With its sums, results
    # and second buffers, a tile needs about 14 times that.
    block_keys = min(BLOCK_KEYS[dtype], _power_of_two_below(chip.vmem_bytes // 8 // key_bytes(layout)))
    block_keys = max(block_keys, layout.page_tokens, MATRIX_SIDE)
    query_bytes = q_heads * layout.head_dim * ITEM_BYTES[dtype]
    tile_tokens = min(tokens, TILE_TOKENS, _power_of_two_below(chip.vmem_bytes // 32 // query_bytes))
    wide_keys = min(_power_of_two_below(STEP_SCORES[dtype] // (q_heads * TILE_TOKENS)), block_keys, WIDEST_STEP)
    return AttentionTiles(
        tile_tokens=tile_tokens,
        block_keys=block_keys,
        decode_keys=_step_sizes(block_keys * eighths // 8 for eighths in (1, 2, 4, 6, 8)),
        prefill_keys=_step_sizes((MATRIX_SIDE, wide_keys // 2, wide_keys)),
        chunk_heads=max(n for n in range(1, group + 1) if group % n == 0 and n * tile_tokens <= MATRIX_SIDE),
        vmem_bytes=chip.vmem_bytes * 15 // 16,
    )


def key_bytes(layout: PagedLayout) -> int:
    """One token's keys and values in one layer."""
    return layout.page_bytes // (layout.layers * layout.page_tokens)


def visible_pairs(context: int, length: int) -> int:
    """The pairs of a query and a key in a sequence. Each costs 4 * head_dim FLOPs for every query head."""
    return length * context + length * (length + 1) // 2


def _step_sizes(keys: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({math.ceil(count / MATRIX_SIDE) * MATRIX_SIDE for count in keys}))


def _power_of_two_below(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _check(layout: PagedLayout, *, q_heads: int, tokens: int, dtype: str) -> None:
    escape = "or the reference of paged_attention"
    if layout.head_dim % LANES:
        raise ValueError(f"Cannot tile attention heads of {layout.head_dim}; use a multiple of {LANES}, {escape}.")
    if layout.page_tokens not in PAGE_TOKENS:
        raise ValueError(f"Cannot tile pages of {layout.page_tokens} tokens; use one of {PAGE_TOKENS}, {escape}.")
    if q_heads % layout.kv_heads:
        raise ValueError(f"Cannot share {layout.kv_heads} KV heads among {q_heads} query heads; use a multiple.")
    if tokens % PACKED_ROWS:
        raise ValueError(f"Cannot tile a bucket of {tokens} tokens; pad it to a multiple of {PACKED_ROWS}.")
    if dtype not in STEP_SCORES:
        raise ValueError(f"Cannot attend with {dtype} activations; use {' or '.join(STEP_SCORES)}.")
