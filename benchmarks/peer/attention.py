"""tokamax's batched ragged paged attention."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from tokamax._src.ops.batched_rpa.kernel import wrapper
from tokamax.ops import tpu

from benchmarks.peer import LONGEST_DECODE
from benchmarks.schedule import Case

HEADS = (32, 2)  # of queries, and of keys and values
HEAD_DIM = 256
PAGE_TOKENS = 256

Config = tpu.BatchedRpaConfig


def rivals(ours: Case) -> list[Case]:
    lengths, contexts, cache_dtype = (ours.workload[key] for key in ("lengths", "contexts", "cache_dtype"))
    configs: list[Config | None]
    if max(lengths) <= LONGEST_DECODE:
        # Its tuning for the 397B has four blocks of 2,048 FP8 keys; short sequences suit eight of half that.
        # Prefill's blocks are the least allowed, as that kernel is idle.
        keys = 2048 // jnp.dtype(cache_dtype).itemsize
        batches = [4] * (max(contexts) > keys) + [8] * (min(contexts) < 2 * keys)
        configs = [
            Config(16, 16, bkv_sz=4 * keys // batch, decode_batch_size=batch, prefill_batch_size=1) for batch in batches
        ]
    else:
        # The blocks that the kernel picks itself beat its tuning, which has 256 queries; short chunks suit fewer.
        queries = 256 if len(lengths) == 1 else 128
        configs = [None, Config(queries, 64, bkv_sz=512, decode_batch_size=4, prefill_batch_size=1)]
    shapes = {"cache_dtype": jnp.dtype(cache_dtype), "heads": ours.workload["heads"]}
    return [attention(lengths, contexts, config=config, **shapes) for config in configs]


def attention(
    lengths: Sequence[int], contexts: Sequence[int], *, cache_dtype: Any, config: Config | None, heads: Any = HEADS
) -> Case:
    """With no config, the kernel picks its own blocks from the size of VMEM."""
    totals = np.add(lengths, contexts, dtype=np.int32)
    window = lengths[0] if lengths[0] <= LONGEST_DECODE else 1
    num_seqs = len(lengths)
    tokens = sum(lengths)
    decodes = list(lengths).count(window)
    pages = num_seqs * -(-int(totals.max()) // PAGE_TOKENS)
    cache_shape = wrapper.get_kv_cache_shape(pages, PAGE_TOKENS, heads[1], HEAD_DIM, cache_dtype)
    operation = tpu.BatchedRpa(config=config, bypass_device_check=True) if config else wrapper.ragged_paged_attention
    fresh = ShapeDtypeStruct((tokens, heads[1], HEAD_DIM), cache_dtype)
    return Case(
        name="BatchedRpa",
        work=str(config or "its own blocks"),
        function=functools.partial(operation, sm_scale=HEAD_DIM**-0.5, decode_query_size=window),
        arguments=(
            ShapeDtypeStruct((tokens, heads[0], HEAD_DIM), jnp.bfloat16),
            fresh,
            fresh,
            ShapeDtypeStruct(cache_shape, cache_dtype),
            totals,
            np.arange(pages, dtype=np.int32),
            np.cumsum([0, *lengths], dtype=np.int32),
            np.array([decodes, decodes, num_seqs], np.int32),
        ),
        donate=(3,),
        floor_seconds=0,
    )
