"""Prefills, a chunk of 128 tokens at a time, with every head's state resident in VMEM.

There is no grid: the kernel loops over sequences, their chunks, and groups of heads. A sequence's first chunk starts at
the tile of 16 tokens that holds its first token, and other sequences' tokens in a chunk are masked. While a chunk is
computed, the next chunk and the next sequence's state arrive, and the last chunk's output and the last state leave.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.gated_delta import CHUNK_TOKENS, TILE_TOKENS, key_heads_per_group
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, fold
from vllm_ironwood.kernels.gated_delta.chunk import advance_chunk
from vllm_ironwood.kernels.gated_delta.copies import Copy, Ref, fill_folded, in_hbm, start, vmem_limit, wait
from vllm_ironwood.kernels.gated_delta.reference import normalise
from vllm_ironwood.kernels.gated_delta.replay import add_up
from vllm_ironwood.kernels.gated_delta.table import Header, Sequence, read_header, read_sequence
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES, SUBLANES, RecurrentLayout, round_up

CHUNK_TILES = CHUNK_TOKENS // TILE_TOKENS


class Buffers(NamedTuple):
    """All in VMEM."""

    qkv: Ref  # [tiles, 16, channels]: a chunk as it arrives
    gates: Ref  # f32[tiles, 16, 2 * 128]
    inputs: Ref  # f32[heads of q, k and v, history + tokens, 128]: one head wide, so a load may start at any token
    head_gates: Ref  # f32[2 * 128, tokens]
    out: Ref  # [2, tiles, 16, value_heads * 128]
    state: Ref  # f32[value_heads, 128, 128]
    window: Ref  # f32[heads of q, k and v, taps - 1, 128]
    state_in: Ref  # these four are laid out and typed as in a slot
    conv_in: Ref
    state_out: Ref
    conv_out: Ref


class Semaphores(NamedTuple):
    chunk_in: Ref
    chunk_out: Ref
    slot_in: Ref
    slot_out: Ref


class Chunk(NamedTuple):
    tile: Array  # the first one
    tiles: Array  # how many hold tokens of the sequence
    start: Array  # the sequence owns tokens start:stop of the chunk
    stop: Array

    @classmethod
    def of(cls, first_token: Array, seq_stop: Array) -> "Chunk":
        tile = lax.div(first_token, TILE_TOKENS)
        stop = jnp.minimum(seq_stop - tile * TILE_TOKENS, CHUNK_TOKENS)
        return cls(tile, pl.cdiv(stop, TILE_TOKENS), first_token - tile * TILE_TOKENS, stop)

    def owned(self, lanes: int) -> Array:
        """Which tokens are the sequence's, bool[tokens, lanes]."""
        token = lax.broadcasted_iota(jnp.int32, (CHUNK_TOKENS, lanes), 0)
        return (self.start <= token) & (token < self.stop)


def prefill(
    cache: RecurrentCache, qkv: Array, *, conv_weight: Array, gates: Array, table: Array, target: Target
) -> tuple[Array, RecurrentCache]:
    """The output is undefined on the decodes' tokens and, if there is no prefill, on the rest of their tile."""
    layout = cache.layout(qkv.shape[1])
    out = pltpu.HBM((len(qkv) // TILE_TOKENS, TILE_TOKENS, layout.value_heads * LANES), qkv.dtype)
    buffers = _buffers(layout)
    hbm, vmem, smem = (pl.BlockSpec(memory_space=space) for space in (pltpu.HBM, pltpu.VMEM, pltpu.SMEM))
    out, states, conv = pl.pallas_call(
        functools.partial(_kernel, layout),
        name="gated_delta_prefill",
        in_specs=[smem, vmem, hbm, hbm, hbm, hbm],
        out_specs=[hbm, hbm, hbm],
        out_shape=[out, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (cache.states, cache.conv))],
        scratch_shapes=[buffers, Semaphores(*[pltpu.SemaphoreType.DMA] * len(Semaphores._fields))],
        input_output_aliases={4: 1, 5: 2},
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit(buffers, target)),
        interpret=target.interpret,
    )(
        table,
        fold(conv_weight).swapaxes(0, 1),
        in_hbm(qkv.reshape(-1, TILE_TOKENS, qkv.shape[1])),
        in_hbm(gates.reshape(-1, TILE_TOKENS, gates.shape[1])),
        cache.states,
        cache.conv,
    )
    return out.reshape(len(qkv), -1), replace(cache, states=states, conv=conv)


def _buffers(layout: RecurrentLayout) -> Buffers:
    state, conv = (pltpu.VMEM(spec.shape[2:], jnp.dtype(spec.dtype)) for spec in layout.state_slot_arrays(1).values())
    window = layout.conv_taps - 1
    heads = layout.conv_channels // LANES
    return Buffers(
        qkv=pltpu.VMEM((CHUNK_TILES, TILE_TOKENS, layout.conv_channels), conv.dtype),
        gates=pltpu.VMEM((CHUNK_TILES, TILE_TOKENS, 2 * LANES), jnp.float32),
        inputs=pltpu.VMEM((heads, round_up(window, SUBLANES) + CHUNK_TOKENS, LANES), jnp.float32),
        head_gates=pltpu.VMEM((2 * LANES, CHUNK_TOKENS), jnp.float32),
        out=pltpu.VMEM((2, CHUNK_TILES, TILE_TOKENS, layout.value_heads * LANES), conv.dtype),
        state=pltpu.VMEM(state.shape, jnp.float32),
        window=pltpu.VMEM((heads, window, LANES), jnp.float32),
        state_in=state,
        conv_in=conv,
        state_out=state,
        conv_out=conv,
    )


def _kernel(layout: RecurrentLayout, table_smem: Ref, *refs: Ref) -> None:
    weight_vmem, qkv_hbm, gates_hbm, _, _, *rest = refs  # the slots are reached through the outputs that alias them
    Prefill(layout, read_header(table_smem), table_smem, weight_vmem, qkv_hbm, gates_hbm, *rest).run()


@dataclass(frozen=True)
class Prefill:
    layout: RecurrentLayout
    header: Header
    table_smem: Ref
    weight_vmem: Ref  # f32[heads of q, k and v, taps, 128]
    qkv_hbm: Ref  # [tiles, 16, channels]
    gates_hbm: Ref  # f32[tiles, 16, 2 * 128]
    out_hbm: Ref  # [tiles, 16, value_heads * 128]
    states_hbm: Ref
    conv_hbm: Ref
    vmem: Buffers
    semaphores: Semaphores

    def run(self) -> None:

        @pl.when(self.header.num_decodes < self.header.num_seqs)
        def _() -> None:
            seq = read_sequence(self.table_smem, self.header.num_decodes)
            start(self.chunk_in(Chunk.of(seq.start, seq.stop)), self.semaphores.chunk_in)
            start(self.slot_in(seq), self.semaphores.slot_in)
            none_yet = Chunk(*[jnp.int32(0)] * 4), jnp.int32(0)
            last, buffer = lax.fori_loop(self.header.num_decodes, self.header.num_seqs, self.run_sequence, none_yet)
            wait(self.chunk_out(last, buffer), self.semaphores.chunk_out)
            wait(self.slot_out(seq), self.semaphores.slot_out)

        self.zero_padding()

    def run_sequence(self, index: Array, carry: tuple[Chunk, Array]) -> tuple[Chunk, Array]:
        """`carry` is the chunk whose output is on its way out, and the output buffer that holds it."""
        vmem = self.vmem
        semaphores = self.semaphores
        seq = read_sequence(self.table_smem, index)
        next_seq = read_sequence(self.table_smem, jnp.minimum(index + 1, self.header.num_seqs - 1))

        wait(self.slot_in(seq), semaphores.slot_in)
        vmem.state[...] = jnp.where(seq.stored > 0, vmem.state_in[...].astype(jnp.float32), 0)
        window = jnp.where(seq.stored > 0, vmem.conv_in[...].astype(jnp.float32), 0)
        vmem.window[...] = window.swapaxes(0, 1)[: vmem.window.shape[0]]
        pl.when(index + 1 < self.header.num_seqs)(lambda: start(self.slot_in(next_seq), semaphores.slot_in))

        def run_chunk(number: Array, carry: tuple[Chunk, Array]) -> tuple[Chunk, Array]:
            last, last_buffer = carry
            buffer = 1 - last_buffer
            chunk = Chunk.of(jnp.maximum(seq.start, origin + number * CHUNK_TOKENS), seq.stop)
            next_token = chunk.tile * TILE_TOKENS + chunk.stop
            next_chunk = Chunk.of(next_token, jnp.where(next_token < seq.stop, seq.stop, next_seq.stop))

            wait(self.chunk_in(chunk), semaphores.chunk_in)
            self.unpack(chunk)
            pl.when(next_token < self.header.num_tokens)(lambda: start(self.chunk_in(next_chunk), semaphores.chunk_in))
            groups = self.layout.key_heads // key_heads_per_group(self.layout)
            pl.loop(0, groups)(functools.partial(self.run_group, chunk, vmem.out.at[buffer]))
            wait(self.chunk_out(last, last_buffer), semaphores.chunk_out)

            @pl.when((chunk.start > 0) & (last.tiles > 0))
            def _keep_the_last_sequences_part_of_a_shared_tile() -> None:
                is_earlier = lax.broadcasted_iota(jnp.int32, (TILE_TOKENS, 1), 0) < chunk.start
                vmem.out[buffer, 0] = jnp.where(is_earlier, vmem.out[last_buffer, last.tiles - 1], vmem.out[buffer, 0])

            start(self.chunk_out(chunk, buffer), semaphores.chunk_out)
            return chunk, buffer

        origin = seq.start - lax.rem(seq.start, TILE_TOKENS)
        carry = lax.fori_loop(0, pl.cdiv(seq.stop - origin, CHUNK_TOKENS), run_chunk, carry)

        pl.when(index > self.header.num_decodes)(lambda: wait(self.slot_out(seq), semaphores.slot_out))
        vmem.state_out[...] = vmem.state[...].astype(vmem.state_out.dtype)
        vmem.conv_out[...] = fill_folded(vmem.window[...].swapaxes(0, 1), vmem.conv_out)
        start(self.slot_out(seq), semaphores.slot_out)
        return carry

    def unpack(self, chunk: Chunk) -> None:
        """Split the chunk by head, blank other sequences' tokens, and put the window before this one's first."""
        vmem = self.vmem
        history = vmem.inputs.shape[1] - CHUNK_TOKENS
        window = self.layout.conv_taps - 1
        owned = chunk.owned(LANES)
        for head in range(self.layout.conv_channels // LANES):
            x = vmem.qkv[:, :, pl.ds(head * LANES, LANES)].reshape(owned.shape)
            vmem.inputs[head] = jnp.pad(jnp.where(owned, x, 0).astype(jnp.float32), [(history, 0), (0, 0)])
        vmem.inputs[:, pl.ds(history + chunk.start - window, window)] = vmem.window[...]
        vmem.window[...] = vmem.inputs[:, pl.ds(history + chunk.stop - window, window)]
        vmem.head_gates[...] = jnp.where(chunk.owned(1), vmem.gates[...].reshape(CHUNK_TOKENS, -1), 0).T

    def run_group(self, chunk: Chunk, out_vmem: Ref, group: Array) -> None:
        """Advance a few key heads, with all their value heads, through the chunk."""
        keys = key_heads_per_group(self.layout)
        values = keys * self.layout.head_ratio
        # With zero queries, the padding that shares the last sequence's last tile comes out as zeros.
        q_scale = jnp.where(chunk.owned(LANES), self.layout.key_dim**-0.5, 0)
        heads = pl.ds(group * values, values)
        out, self.vmem.state[heads] = advance_chunk(
            self.vmem.state[heads],
            (normalise(self.convolve(pl.ds(group * keys, keys))) * q_scale).astype(out_vmem.dtype),
            normalise(self.convolve(pl.ds(self.layout.key_heads + group * keys, keys))).astype(out_vmem.dtype),
            self.convolve(pl.ds(2 * self.layout.key_heads + group * values, values)),
            log_decay=self.vmem.head_gates[heads][:, None],
            beta=self.vmem.head_gates[pl.ds(LANES + group * values, values)][:, None],
        )
        width = values * LANES
        out = jnp.concatenate(list(out.astype(out_vmem.dtype)), axis=1).reshape(CHUNK_TILES, TILE_TOKENS, width)
        out_vmem[:, :, pl.ds(pl.multiple_of(group * width, LANES), width)] = out

    def convolve(self, heads: pl.Slice) -> Array:
        weight = self.weight_vmem[heads]
        oldest = self.vmem.inputs.shape[1] - CHUNK_TOKENS - (self.layout.conv_taps - 1)
        shifted = (self.vmem.inputs[heads, pl.ds(oldest + tap, CHUNK_TOKENS)] for tap in range(self.layout.conv_taps))
        return jax.nn.silu(add_up(inputs * weight[:, tap : tap + 1] for tap, inputs in enumerate(shifted)))

    def zero_padding(self) -> None:
        first = pl.cdiv(self.header.num_tokens, TILE_TOKENS)
        tiles = self.out_hbm.shape[0]

        def copies(piece: Array) -> list[Copy]:
            tile = first + piece * CHUNK_TILES
            count = jnp.minimum(tiles - tile, CHUNK_TILES)
            return [Copy(self.vmem.out.at[0, pl.ds(0, count)], self.out_hbm.at[pl.ds(tile, count)])]

        @pl.when(first < tiles)
        def _() -> None:
            self.vmem.out[0] = jnp.zeros(self.vmem.out.shape[1:], self.vmem.out.dtype)
            pieces = pl.cdiv(tiles - first, CHUNK_TILES)
            pl.loop(0, pieces)(lambda piece: start(copies(piece), self.semaphores.chunk_out))
            pl.loop(0, pieces)(lambda piece: wait(copies(piece), self.semaphores.chunk_out))

    def chunk_in(self, chunk: Chunk) -> list[Copy]:
        there, here = pl.ds(chunk.tile, chunk.tiles), pl.ds(0, chunk.tiles)
        return [
            Copy(self.qkv_hbm.at[there], self.vmem.qkv.at[here]),
            Copy(self.gates_hbm.at[there], self.vmem.gates.at[here]),
        ]

    def chunk_out(self, chunk: Chunk, buffer: Array) -> list[Copy]:
        here = self.vmem.out.at[buffer, pl.ds(0, chunk.tiles)]
        return [Copy(here, self.out_hbm.at[pl.ds(chunk.tile, chunk.tiles)], chunk.tiles > 0)]

    def slot_in(self, seq: Sequence) -> list[Copy]:
        slot = self.header.layer, seq.read
        return [
            Copy(self.states_hbm.at[slot], self.vmem.state_in, seq.stored > 0),
            Copy(self.conv_hbm.at[slot], self.vmem.conv_in, seq.stored > 0),
        ]

    def slot_out(self, seq: Sequence) -> list[Copy]:
        slot = self.header.layer, seq.write
        return [Copy(self.vmem.state_out, self.states_hbm.at[slot]), Copy(self.vmem.conv_out, self.conv_hbm.at[slot])]
