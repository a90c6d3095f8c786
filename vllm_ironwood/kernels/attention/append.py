"""The kernel that writes this step's keys and values into their pages.

Several tokens share each word or row of a page, so a DMA cannot write one alone. The kernel rewrites windows instead:
aligned runs of positions in a page. The grid is over tiles of tokens. Within a tile, a round takes many windows
through each stage together (look up the page, read, merge and write), so that it waits three times, not three times
for each window.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.attention.spans import Ref, Sequences
from vllm_ironwood.kernels.attention.stream import divide, start_page_copy, start_table_copy, wait_for_copies
from vllm_ironwood.kernels.attention.windows import CodeWindows, FloatWindows
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES

ROUND_WINDOWS = 64
MERGED_TOGETHER = 8


class Run(NamedTuple):
    """The tokens that one window gains."""

    token: Ref  # the first, counted from the start of the tile
    length: Ref
    offset: Ref  # of the first, in its page
    entry: Ref  # where the page's id is, in the pieces of the page table


class Scratch(NamedTuple):
    fresh: FloatWindows | CodeWindows  # the tile's keys and values
    windows_vmem: PagedCache  # ROUND_WINDOWS pages of a window's tokens
    runs_smem: Run  # each i32[ROUND_WINDOWS]
    table_smem: Ref  # i32[ROUND_WINDOWS * LANES]
    sem: Ref
    seq_smem: Ref  # i32[1]: the sequence in which the tile starts


def append(cache: PagedCache, *, k: Array, v: Array, page_table: Array, seqs: Sequences, target: Target) -> PagedCache:
    kind = CodeWindows if cache.codec else FloatWindows
    window_tokens, most_tokens = kind.sizes()
    tile_tokens = min(most_tokens, k.shape[0])
    rotations = cache.rotations(k.dtype)
    scratch = Scratch(
        kind.shapes(cache, tile_tokens),
        cache.buffers(ROUND_WINDOWS, tokens=window_tokens),
        Run(*(pltpu.SMEM((ROUND_WINDOWS,), jnp.int32) for _ in Run._fields)),
        pltpu.SMEM((ROUND_WINDOWS * LANES,), jnp.int32),
        pltpu.SemaphoreType.DMA(()),
        pltpu.SMEM((1,), jnp.int32),
    )
    tile = pl.BlockSpec((tile_tokens, k.shape[1]), lambda tile, _: (tile, 0))
    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    pool = jax.tree.map(lambda _: in_hbm, cache)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), cache),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(k.shape[0], tile_tokens),),
            in_specs=[pool, tile, tile, in_hbm, whole(rotations)],
            out_specs=pool,
            scratch_shapes=[scratch],  # type: ignore[list-item]
        ),
        input_output_aliases={len(seqs) + index: index for index in range(len(cache.arrays))},
        compiler_params=pltpu.CompilerParams(
            vmem_limit_bytes=target.chip.vmem_bytes * 3 // 4, disable_bounds_checks=True
        ),
        interpret=target.interpret,
        name="attention_append",
    )(seqs, cache, k, v, page_table, rotations)


def _kernel(
    seqs: Sequences,
    old_hbm: PagedCache,
    k_vmem: Ref,
    v_vmem: Ref,
    table_hbm: Ref,
    rotations_vmem: Ref,
    new_hbm: PagedCache,
    scratch: Scratch,
) -> None:
    """`old_hbm` and `new_hbm` are the same pages."""
    tile_tokens = k_vmem.shape[0]
    window_tokens = scratch.windows_vmem.page_tokens
    tile_start = pl.program_id(0) * tile_tokens
    tile_end = jnp.minimum(tile_start + tile_tokens, seqs.real_tokens())
    layer = seqs.layer[0]
    fresh, windows_vmem, runs_smem, table_smem, sem, _ = scratch

    def look_up(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        seq, token, window = state
        span = seqs.span(seq, token, tile_tokens)
        length = jnp.minimum(span.end - token, window_tokens - (span.position & (window_tokens - 1)))
        column = divide(span.position, old_hbm.page_tokens)
        entry = start_table_copy(table_hbm, seqs.req_indices[seq], column, table_smem, window, sem)
        run = Run(token - tile_start, length, span.position & (old_hbm.page_tokens - 1), entry)
        for field_smem, value in zip(runs_smem, run, strict=True):
            field_smem[window] = value
        return jnp.where(token + length == span.end, span.next_seq, seq), token + length, window + 1

    def window_in(cache_hbm: PagedCache, window: Array) -> PagedCache:
        offset = pl.multiple_of(runs_smem.offset[window] & -window_tokens, window_tokens)
        return cache_hbm.at(layer, table_smem[runs_smem.entry[window]], tokens=pl.ds(offset, window_tokens))

    def read(window: Array) -> None:
        start_page_copy(window_in(old_hbm, window), windows_vmem.at(window), sem)

    def merge(first: Array, *, windows: Array) -> None:
        """Several together, to share the wait for the vector unit. Past the last, buffers get what nobody reads."""
        merged = []
        for window in (first + index for index in range(MERGED_TOGETHER)):
            token, length, offset, _ = (field_smem[jnp.minimum(window, windows - 1)] for field_smem in runs_smem)
            old = [ref[window] for ref in windows_vmem.arrays]
            merged.append(fresh.merge(old, token=token, offset=offset & (window_tokens - 1), length=length))
        for ref, arrays in zip(windows_vmem.arrays, zip(*merged, strict=True), strict=True):
            ref[pl.ds(first, MERGED_TOGETHER)] = jnp.stack(arrays)

    def write(window: Array) -> None:
        start_page_copy(windows_vmem.at(window), window_in(new_hbm, window), sem)

    def copy_all(start_copy: Callable[[Array], None], windows: Array) -> None:
        pl.loop(0, windows)(start_copy)
        wait_for_copies(windows, ROUND_WINDOWS, lambda count: windows_vmem.at(slice(count)).arrays, sem)

    def run_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        seq, token, windows = lax.while_loop(
            lambda state: (state[1] < tile_end) & (state[2] < ROUND_WINDOWS), look_up, (*state, jnp.int32(0))
        )
        wait_for_copies(windows, ROUND_WINDOWS, lambda count: [table_smem.at[: count * LANES]], sem)
        copy_all(read, windows)
        pl.loop(0, windows, step=MERGED_TOGETHER)(functools.partial(merge, windows=windows))
        copy_all(write, windows)
        return seq, token

    @pl.when(tile_start < tile_end)
    def append_tile() -> None:
        fresh.prepare(k_vmem, v_vmem, rotations_vmem)
        seq = jnp.where(tile_start == 0, 0, scratch.seq_smem[0])
        scratch.seq_smem[0], _ = lax.while_loop(lambda state: state[1] < tile_end, run_round, (seq, tile_start))


def whole(array: Array | None) -> pl.BlockSpec | None:
    """All of it stays in VMEM."""
    return None if array is None else pl.BlockSpec(memory_space=pltpu.VMEM)
