"""The sum of each token's rows, on the SparseCores.

Each core takes a range of the columns, and each of its subcores a range of the tokens. A subcore works on two tokens at
a time, which share the output's words, while the rows of the next two arrive. The output leaves by tiles of 16
tokens, from one buffer: a subcore can wait only for all of its writes to HBM at once.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from vllm_ironwood.costs.row_sum import PAIR, SUBCORE_LANES, TILE_TOKENS, subcores_for
from vllm_ironwood.kernels.row_sum.reference import unpack_words
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES

# It objects to the semaphore that `sync_copy` itself supplies, and that the interpreter needs.
warnings.filterwarnings("ignore", category=plsc.SparseCorePushStreamWarning)


def row_sum(words: Array, *, places: Array, target: Target) -> Array:
    """See `reference.row_sum`."""
    top_k, tokens = places.shape
    hidden = 2 * words.shape[1]
    subcores = subcores_for(target.chip, tokens=tokens, top_k=top_k, hidden=hidden)
    if not subcores:
        raise ValueError(f"The SparseCores cannot sum {top_k} rows of {hidden} for {tokens} tokens; use the reference.")
    columns = hidden // target.chip.sparse_cores
    sums = jax.ShapeDtypeStruct((tokens, hidden), jnp.bfloat16)
    scratch: list[Any] = [
        pltpu.VMEM((tokens // subcores * SUBCORE_LANES,), jnp.int32),
        pltpu.VMEM((2, PAIR * top_k, 1, columns // 2), jnp.uint32),
        pltpu.VMEM((TILE_TOKENS, columns), jnp.bfloat16),
        pltpu.SemaphoreType.DMA((2,)),
    ]
    if target.interpret:  # it would give every subcore of a mesh the index 0, so they take turns in a grid
        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        grid: Any = (("core", target.chip.sparse_cores), ("subcore", subcores))
        specs: dict[str, Any] = {"in_specs": [in_hbm, in_hbm], "out_specs": in_hbm, "scratch_shapes": scratch}
        return pl.pallas_call(_kernel, sums, grid=grid, interpret=target.interpret, **specs)(words, _lists(places))
    mesh = plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="subcore", num_cores=target.chip.sparse_cores, num_subcores=subcores
    )
    return pl.kernel(_kernel, sums, mesh=mesh, scratch_types=scratch, name="row_sum")(words, _lists(places))


def _lists(places: Array) -> Array:
    """For each token one vector register: its rows, moved to the front, and in the last lane their number."""
    is_row = places >= 0
    lanes = jnp.arange(SUBCORE_LANES)[:, None]
    listed = jnp.where(is_row & (jnp.cumsum(is_row, axis=0) == lanes[:, None] + 1), places, 0).sum(axis=1)
    return jnp.where(lanes == SUBCORE_LANES - 1, is_row.sum(axis=0), listed).T.reshape(-1)


def _kernel(words_hbm: Any, lists_hbm: Any, out_hbm: Any, lists_vmem: Any, *scratch: Any) -> None:
    tokens = lists_vmem.shape[0] // SUBCORE_LANES
    first_token = lax.axis_index("subcore") * tokens
    subcore = _Subcore(lax.axis_index("core"), first_token, words_hbm, out_hbm, lists_vmem, *scratch)
    pltpu.sync_copy(lists_hbm.at[pl.ds(first_token * SUBCORE_LANES, tokens * SUBCORE_LANES)], lists_vmem)
    subcore.start_rows(0)

    @pl.loop(0, tokens, step=TILE_TOKENS)
    def _(first: Array) -> None:
        @pl.loop(first, first + TILE_TOKENS, step=PAIR)
        def _(token: Array) -> None:
            pl.when(token + PAIR < tokens)(lambda: subcore.start_rows(token + PAIR))
            subcore.add_rows(token)

        subcore.send_tile(first)


@dataclass(frozen=True)
class _Subcore:
    """Its methods number its own tokens from 0, and take the first token of a pair."""

    core: Array
    first_token: Array
    words_hbm: Any
    out_hbm: Any
    lists_vmem: Any
    rows_vmem: Any  # u32[2, PAIR * top_k, 1, columns / 2]
    out_vmem: Any  # bf16[TILE_TOKENS, columns]
    fetched: Any

    @property
    def top_k(self) -> int:
        return self.rows_vmem.shape[1] // PAIR

    @property
    def columns(self) -> int:
        return self.out_vmem.shape[1]

    def start_rows(self, token: Any) -> None:
        for member in range(PAIR):
            pl.loop(0, self._count(token + member))(functools.partial(self._start_row, token, member))

    def add_rows(self, token: Array) -> None:
        counts = [self._count(token + member) for member in range(PAIR)]
        pl.loop(0, sum(counts))(lambda _: self._fetch(token, index=0, place=0).wait())
        pair = pl.ds(pl.multiple_of(lax.rem(token, TILE_TOKENS), PAIR), PAIR)

        @pl.loop(0, self.columns // 2, step=LANES)
        def _(first_word: Array) -> None:
            sums = [self._sum(token, member, counts[member], first_word) for member in range(PAIR)]
            for index, both in enumerate(zip(*sums, strict=True)):
                column = 2 * first_word + index % 2 * LANES + index // 2 * SUBCORE_LANES
                self.out_vmem[pair, _register(column)] = jnp.stack(both).astype(jnp.bfloat16)

    def send_tile(self, token: Array) -> None:
        tokens = pl.ds(pl.multiple_of(self.first_token + token, TILE_TOKENS), TILE_TOKENS)
        pltpu.sync_copy(self.out_vmem, self.out_hbm.at[tokens, self._own(self.columns)])

    def _sum(self, token: Array, member: int, count: Array, first_word: Array) -> list[Array]:
        """One line of words, summed over a token's rows: for each register of it, the low halves and the high ones."""

        def add(index: Array, totals: list[Array]) -> list[Array]:
            row_vmem = self.rows_vmem.at[_buffer(token), member * self.top_k + index]
            words = [row_vmem[0, _register(first_word + lane)] for lane in range(0, LANES, SUBCORE_LANES)]
            halves = [half for register in words for half in unpack_words(register)]
            return [total + half for total, half in zip(totals, halves, strict=True)]

        return lax.fori_loop(0, count, add, [jnp.zeros(SUBCORE_LANES, jnp.float32)] * (2 * LANES // SUBCORE_LANES))

    def _start_row(self, token: Any, member: int, index: Array) -> None:
        listed = self.lists_vmem[pl.ds((token + member) * SUBCORE_LANES + index, 1)]
        self._fetch(token, index=member * self.top_k + index, place=listed[0]).start()

    def _fetch(self, token: Any, *, index: Any, place: Any) -> Any:
        row_hbm = self.words_hbm.at[pl.ds(place, 1), self._own(self.columns // 2)]
        return pltpu.make_async_copy(row_hbm, self.rows_vmem.at[_buffer(token), index], self.fetched.at[_buffer(token)])

    def _count(self, token: Any) -> Array:
        return self.lists_vmem[_register(token * SUBCORE_LANES)][SUBCORE_LANES - 1]

    def _own(self, width: int) -> Any:
        return pl.ds(pl.multiple_of(self.core * width, width), width)


def _buffer(token: Any) -> Any:
    return token >> 1 & 1


def _register(first: Any) -> Any:
    return pl.ds(pl.multiple_of(first, SUBCORE_LANES), SUBCORE_LANES)
