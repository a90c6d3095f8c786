"""One 397B attention layer on one device: both kernels, and the XLA operations around them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from jax import Array, ShapeDtypeStruct

from benchmarks.schedule import Case
from vllm_ironwood.costs.attention import AttentionTiles, attention_tiles, key_bytes, visible_pairs
from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.pallas import paged_attention
from vllm_ironwood.kernels.attention.stream import BUFFERS, PAGES_PER_TRIP
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.arrays import PACKED_ROWS
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.paged_layout import PagedLayout

MAX_NUM_SEQS = 64
MAX_PAGES_PER_SEQ = 1024
POOL_PAGES = 3200
Q_HEADS = 32
LAYOUT = PagedLayout(layers=15, kv_heads=2, head_dim=256, page_tokens=256, dtype="float8_e4m3fn")
BF16_PAGES = replace(LAYOUT, dtype="bfloat16")


def cases() -> list[Case]:
    ragged = np.random.default_rng(0).integers(1024, 9216, MAX_NUM_SEQS).tolist()
    prompts = [371, 9, 150, 45, 203, 77, 131, 38]
    return [
        decode_case("attention_decode", "64 x 8,192, FP8 pages", [8191] * 64),
        prefill_case("attention_prefill", "1,024 queries at 8k", [1024], [7168]),
        decode_case("attention_decode_8", "8 x 8,192", [8191] * 8),
        decode_case("attention_decode_1k", "64 x 1,024", [1023] * 64),
        decode_case("attention_decode_5k", "64 x 5,120", [5119] * 64),
        decode_case("attention_decode_ragged", "64 sequences of 1k to 9k", ragged),
        decode_case("attention_decode_100k", "8 x 100,000", [99_999] * 8),
        decode_case("attention_decode_bf16", "64 x 8,192, bf16 pages", [8191] * 64, layout=BF16_PAGES),
        decode_case("attention_decode_drafts", "32 x 8,192 with 3 drafts", [8188] * 32, tokens=4),
        decode_case("attention_decode_tp8", "8 x 8,192, an eighth of the heads", [8191] * 8, tp=8),
        prefill_case("attention_prefill_8", "8 x 128 queries at 8k", [128] * 8, [8064] * 8),
        prefill_case("attention_prefill_ragged", "8 chunks of 9 to 371, at 1k to 9k", prompts, ragged[:8]),
        prefill_case("attention_prefill_100k", "1,024 queries at 100k", [1024], [98_976]),
    ]


def decode_case(
    name: str, work: str, contexts: Sequence[int], *, tokens: int = 1, layout: PagedLayout = LAYOUT, tp: int = 1
) -> Case:
    layout = replace(layout, kv_heads=max(layout.kv_heads // tp, 1))
    return _case(name, work, layout, _batch([tokens] * len(contexts), contexts, len(contexts), tokens), Q_HEADS // tp)


def prefill_case(
    name: str, work: str, lengths: Sequence[int], contexts: Sequence[int], *, layout: PagedLayout = LAYOUT
) -> Case:
    case = _case(name, work, layout, _batch(lengths, contexts, 0, 1))
    tiles = attention_tiles(TPU7X, layout, q_heads=Q_HEADS, tokens=sum(lengths), dtype="bfloat16")
    spans = list(_spans(lengths, contexts, tiles))
    pages = sum(-(-keys // LAYOUT.page_tokens) for _, keys in spans)
    return replace(
        case,
        runs={"attention": _prefill_runs(spans, sum(lengths) // tiles.tile_tokens, tiles)},
        hbm_bytes=sum(lengths) * _token_bytes(layout) + pages * layout.page_tokens * key_bytes(layout),
    )


def _case(name: str, work: str, layout: PagedLayout, batch: RaggedBatch, q_heads: int = Q_HEADS) -> Case:
    lengths = np.diff(batch.starts)[: batch.num_seqs].tolist()
    contexts = batch.context[: batch.num_seqs].tolist()
    bucket = -(-sum(lengths) // PACKED_ROWS) * PACKED_ROWS
    q, k = (ShapeDtypeStruct((bucket, heads * layout.head_dim), "bfloat16") for heads in (q_heads, layout.kv_heads))
    pool = {name: ShapeDtypeStruct(spec.shape, spec.dtype) for name, spec in layout.arrays(POOL_PAGES).items()}
    seq_pages = -(-(max(contexts) + max(lengths)) // layout.page_tokens)
    page_table = np.zeros((MAX_NUM_SEQS, MAX_PAGES_PER_SEQ), np.int32)
    page_table[: len(lengths), :seq_pages] = np.arange(len(lengths) * seq_pages).reshape(-1, seq_pages)
    least_bytes = sum(contexts) * key_bytes(layout) + sum(lengths) * _token_bytes(layout, q_heads)
    flops = 4 * q_heads * layout.head_dim * sum(map(visible_pairs, contexts, lengths))
    return Case(
        name=name,
        work=work,
        workload={
            "lengths": lengths,
            "contexts": contexts,
            "cache_dtype": layout.dtype,
            "heads": (q_heads, layout.kv_heads),
        },
        function=_layer,
        arguments=(PagedCache(**pool, codec=layout.codec), q, k, k, page_table, np.int32(0), batch),
        donate=(0, 1),
        hbm_bytes=least_bytes,
        bf16_flops=flops,
        floor_seconds=max(least_bytes / TPU7X.hbm_bytes_per_second, flops / TPU7X.bf16_flops_per_second),
    )


def _layer(
    cache: PagedCache, q: Array, k: Array, v: Array, page_table: Array, layer: Array, batch: RaggedBatch
) -> tuple[Array, PagedCache]:
    return paged_attention(cache, q, k=k, v=v, page_table=page_table, layer=layer, batch=batch, target=Target())


def _batch(lengths: Sequence[int], contexts: Sequence[int], decodes: int, decode_tokens: int) -> RaggedBatch:
    padding = [0] * (MAX_NUM_SEQS - len(lengths))
    return RaggedBatch(
        starts=np.cumsum([0, *lengths, *padding], dtype=np.int32),
        context=np.array([*contexts, *padding], np.int32),
        req_indices=np.arange(MAX_NUM_SEQS, dtype=np.int32),
        num_decodes=np.int32(decodes),
        num_seqs=np.int32(len(lengths)),
        decode_tokens=decode_tokens,
    )


def _token_bytes(layout: PagedLayout, q_heads: int = Q_HEADS) -> int:
    """A query, its result, and a key and a value in bfloat16 and as stored."""
    return 4 * (q_heads + layout.kv_heads) * layout.head_dim + key_bytes(layout)


def _spans(lengths: Sequence[int], contexts: Sequence[int], tiles: AttentionTiles) -> Iterator[tuple[int, int]]:
    """Each span's tokens and keys."""
    starts = itertools.accumulate(lengths, initial=0)
    for (start, end), context in zip(itertools.pairwise(starts), contexts, strict=True):
        splits = [token for token in range(start + 1, end) if token % tiles.tile_tokens == 0]
        yield from (
            (split - last, context + split - start) for last, split in itertools.pairwise((start, *splits, end))
        )


def _prefill_runs(spans: Sequence[tuple[int, int]], grid: int, tiles: AttentionTiles) -> dict[str, int]:
    """Prefill branches on a vector's value, so its trips are counted here, for scores that stay in range."""
    blocks = [min(keys - first, tiles.block_keys) for _, keys in spans for first in range(0, keys, tiles.block_keys)]
    trips = [divmod(-(-keys // LAYOUT.page_tokens), PAGES_PER_TRIP) for keys in blocks]
    opening, later = (np.sum(part, axis=0).tolist() for part in (trips[: BUFFERS - 1], trips[BUFFERS - 1 :]))
    steps = Counter[int]()
    for keys in blocks:
        left = -(-keys // tiles.prefill_keys[0]) * tiles.prefill_keys[0]
        for size in reversed(tiles.prefill_keys):
            steps[size] += left // size
            left %= size
    runs = {"L1": grid + 2, "L1/P1": grid, "L1/P2": 1, "L1.1": BUFFERS, "L1.2": BUFFERS - 1}  # the grid, and opening
    runs |= {"L1.2.1": opening[0], "L1.2.2": opening[1], "L1.6.1.1": later[0], "L1.6.1.2": later[1]}  # page DMAs
    runs |= {"L1/P3": 0, "L1.3": 0, "L1.4": 0, "L1.5": 0}  # padding and decodes
    runs |= {"L1.6": len(spans), "L1.6.1": len(blocks), "L1.6.1.6": 0}  # the last is the shifted step
    whole = sum(tokens == tiles.tile_tokens for tokens, _ in spans)
    runs |= {"L1.6/P1": whole, "L1.6/P2": len(spans) - whole, "L1.6/P4": whole, "L1.6/P5": len(spans) - whole}
    for loop, size in enumerate(reversed(tiles.prefill_keys), start=3):
        runs |= {f"L1.6.1.{loop}": steps[size], f"L1.6.1.{loop}/P1": 0}
    return runs
