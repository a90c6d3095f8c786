"""Decodes, one sequence at a time, each computed from its stored state and its replay buffer.

There is no grid: the kernel loops over sequences, which take turns in four sets of buffers. While one is computed, the
next two arrive and the last one leaves. Only the filled part of a ring is read, and it is unrolled on the way in, so
that in VMEM entry 0 is always the first token after the stored state.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.gated_delta import DECODE_BUFFERS
from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, RecurrentCache, fold, unfold
from vllm_ironwood.kernels.gated_delta.copies import Copy, Ref, fill_folded, in_hbm, start, vmem_limit, wait
from vllm_ironwood.kernels.gated_delta.reference import normalise
from vllm_ironwood.kernels.gated_delta.replay import Pending, add_up, advance_tokens, apply_pending
from vllm_ironwood.kernels.gated_delta.table import Header, Sequence, read_header, read_sequence
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs import LANES, RecurrentLayout, folded_shape

SEQUENCES_AHEAD = DECODE_BUFFERS - 2


class Buffers(NamedTuple):
    """One sequence's data in VMEM."""

    state: Ref  # [value_heads, 128, 128]
    inputs: Ref  # [taps - 1 + entries, *folded]: the stored window, then the ring's inputs, then this step's
    updates: Ref  # f32[entries, *folded]
    gates: Ref  # f32[decode_tokens, 2, 128]
    out: Ref  # [decode_tokens, *folded]
    arrived: Ref  # semaphores
    left: Ref


def decode(
    cache: RecurrentCache,
    qkv: Array,
    *,
    conv_weight: Array,
    gates: Array,
    table: Array,
    decode_tokens: int,
    target: Target,
) -> tuple[Array, RecurrentCache]:
    """The output is undefined on all tokens but the decodes'."""
    layout = cache.layout(qkv.shape[1])
    width = layout.value_heads * LANES
    buffers = _buffers(layout, decode_tokens)
    hbm, vmem, smem = (pl.BlockSpec(memory_space=space) for space in (pltpu.HBM, pltpu.VMEM, pltpu.SMEM))
    cache_specs = jax.tree.map(lambda _: hbm, cache)
    cache_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), cache)
    out, cache = pl.pallas_call(
        functools.partial(_kernel, layout),
        name="gated_delta_decode",
        in_specs=[smem, vmem, hbm, hbm, cache_specs],
        out_specs=[hbm, cache_specs],
        out_shape=[pltpu.HBM((len(qkv), *folded_shape(width)), qkv.dtype), cache_shapes],
        scratch_shapes=[buffers],
        input_output_aliases={4 + leaf: 1 + leaf for leaf in range(len(jax.tree.leaves(cache)))},
        # Checking the bounds of a sequence's many small copies would take a tenth of its cycles.
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit(buffers, target), disable_bounds_checks=True),
        interpret=target.interpret,
    )(table, fold(conv_weight), in_hbm(fold(qkv)), in_hbm(gates.reshape(len(qkv), 2, LANES)), cache)
    return unfold(out, width), cache


def _buffers(layout: RecurrentLayout, tokens: int) -> Buffers:
    def stack(*shape: int, dtype: str) -> Ref:
        return pltpu.VMEM((DECODE_BUFFERS, *shape), jnp.dtype(dtype))

    # A sequence is always computed at its greatest length, which may run past the end of the ring.
    entries = layout.replay_tokens - 1 + tokens
    return Buffers(
        state=stack(layout.value_heads, layout.key_dim, layout.value_dim, dtype=layout.state_dtype),
        inputs=stack(layout.conv_taps - 1 + entries, *folded_shape(layout.conv_channels), dtype=layout.conv_dtype),
        updates=stack(entries, *folded_shape(layout.update_width), dtype="float32"),
        gates=stack(tokens, 2, LANES, dtype="float32"),
        out=stack(tokens, *folded_shape(layout.value_heads * LANES), dtype=layout.conv_dtype),
        arrived=pltpu.SemaphoreType.DMA((DECODE_BUFFERS,)),
        left=pltpu.SemaphoreType.DMA((DECODE_BUFFERS,)),
    )


def _kernel(layout: RecurrentLayout, table_smem: Ref, *refs: Ref) -> None:
    weight_vmem, qkv_hbm, gates_hbm, _, *rest = refs  # the cache is reached through the outputs that alias it
    Decode(layout, read_header(table_smem), table_smem, weight_vmem, qkv_hbm, gates_hbm, *rest).run()


@dataclass(frozen=True)
class Decode:
    layout: RecurrentLayout
    header: Header
    table_smem: Ref
    weight_vmem: Ref  # f32[taps, *folded]
    qkv_hbm: Ref  # [tokens, *folded]
    gates_hbm: Ref  # f32[tokens, 2, 128]
    out_hbm: Ref  # [tokens, *folded]
    cache_hbm: Ref  # a RecurrentCache of references
    buffers: Buffers

    def run(self) -> None:
        seqs = self.header.num_decodes

        @pl.loop(0, jnp.where(seqs > 0, seqs + DECODE_BUFFERS, 0))
        def _(turn: Array) -> None:
            @pl.when(turn >= DECODE_BUFFERS)
            def _free_the_buffers() -> None:
                seq, vmem = self.take(turn - DECODE_BUFFERS)
                wait(self.copies_out(seq, vmem), vmem.left)

            @pl.when(turn < seqs)
            def _fetch() -> None:
                seq, vmem = self.take(turn)
                start(self.copies_in(seq, vmem), vmem.arrived)

            @pl.when((turn >= SEQUENCES_AHEAD) & (turn < seqs + SEQUENCES_AHEAD))
            def _compute() -> None:
                seq, vmem = self.take(turn - SEQUENCES_AHEAD)
                wait(self.copies_in(seq, vmem), vmem.arrived)
                pl.when(seq.stored == 0)(lambda: self.start_from_zeros(vmem))
                self.compute(seq, vmem)
                pl.when(seq.write != NULL_STATE_SLOT)(lambda: self.advance_state(seq, vmem))
                start(self.copies_out(seq, vmem), vmem.left)

    def take(self, index: Array) -> tuple[Sequence, Buffers]:
        turn = lax.rem(index, DECODE_BUFFERS)
        return read_sequence(self.table_smem, index), Buffers(*(buffer.at[turn] for buffer in self.buffers))

    def start_from_zeros(self, vmem: Buffers) -> None:
        for ref in (vmem.state, vmem.inputs.at[: self.layout.conv_taps - 1]):
            ref[...] = jnp.zeros(ref.shape, ref.dtype)

    def compute(self, seq: Sequence, vmem: Buffers) -> None:
        """Compute the sequence's outputs, and append its updates to those that are pending."""
        layout = self.layout
        tokens = vmem.out.shape[0]
        waiting = seq.context - seq.stored
        keys = layout.key_heads
        inputs = vmem.inputs[pl.ds(waiting, layout.conv_taps - 1 + tokens)].astype(jnp.float32)
        weight = self.weight_vmem[...]
        x = jax.nn.silu(add_up(inputs[tap : tap + tokens] * weight[tap] for tap in range(layout.conv_taps)))
        q = normalise(x[:, :keys]) * layout.key_dim**-0.5
        k = normalise(x[:, keys : 2 * keys])
        v = x[:, 2 * keys : 2 * keys + layout.value_heads].reshape(tokens, keys, layout.head_ratio, -1).swapaxes(1, 2)
        log_decay, beta = jnp.split(vmem.gates[...], 2, axis=1)
        pending = self.pending(vmem, waiting)
        out, corrected = advance_tokens(vmem.state, pending, q, k, v, log_decay=log_decay, beta=beta)
        vmem.out[...] = fill_folded(out.swapaxes(1, 2).reshape(tokens, layout.value_heads, -1), vmem.out)
        updates = jnp.concatenate([k, *jnp.unstack(corrected, axis=1), log_decay], axis=1)
        vmem.updates[pl.ds(waiting, tokens)] = fill_folded(updates, vmem.updates)

    def advance_state(self, seq: Sequence, vmem: Buffers) -> None:
        state = apply_pending(vmem.state[...], self.pending(vmem, seq.write_at - seq.stored))
        vmem.state[...] = state.astype(vmem.state.dtype)

    def pending(self, vmem: Buffers, count: Array) -> Pending:
        updates = vmem.updates[: self.layout.replay_tokens]
        return Pending.of(updates, count, ratio=self.layout.head_ratio, key_heads=self.layout.key_heads)

    def copies_in(self, seq: Sequence, vmem: Buffers) -> list[Copy]:
        window = self.layout.conv_taps - 1
        slot = self.header.layer, seq.read
        ring = self.header.layer, seq.req_idx
        length = seq.stop - seq.start
        waiting = seq.context - seq.stored
        # Of the convolution's inputs, only those before this step's tokens and before the write are wanted.
        oldest = jnp.where(seq.write == NULL_STATE_SLOT, seq.context, jnp.minimum(seq.context, seq.write_at)) - window
        inputs = jnp.maximum(oldest, seq.stored), seq.context
        return [
            Copy(self.cache_hbm.states.at[slot], vmem.state),
            Copy(self.cache_hbm.conv.at[slot], vmem.inputs.at[:window], oldest < seq.stored),
            *_unroll(self.cache_hbm.replay_updates.at[ring], vmem.updates, seq.stored, seq.context, origin=seq.stored),
            *_unroll(self.cache_hbm.replay_conv.at[ring], vmem.inputs, *inputs, origin=seq.stored - window),
            Copy(self.qkv_hbm.at[pl.ds(seq.start, length)], vmem.inputs.at[pl.ds(window + waiting, length)]),
            Copy(self.gates_hbm.at[pl.ds(seq.start, length)], vmem.gates.at[pl.ds(0, length)]),
        ]

    def copies_out(self, seq: Sequence, vmem: Buffers) -> list[Copy]:
        window = self.layout.conv_taps - 1
        slot = self.header.layer, seq.write
        ring = self.header.layer, seq.req_idx
        length = seq.stop - seq.start
        writes = seq.write != NULL_STATE_SLOT
        new = seq.context, seq.context + length
        appended = [
            *_unroll(self.cache_hbm.replay_updates.at[ring], vmem.updates, *new, origin=seq.stored),
            *_unroll(self.cache_hbm.replay_conv.at[ring], vmem.inputs, *new, origin=seq.stored - window),
        ]
        return [
            Copy(vmem.out.at[pl.ds(0, length)], self.out_hbm.at[pl.ds(seq.start, length)]),
            *(Copy(entries_vmem, ring_hbm, needed) for ring_hbm, entries_vmem, needed in appended),
            Copy(vmem.state, self.cache_hbm.states.at[slot], writes),
            Copy(vmem.inputs.at[pl.ds(seq.write_at - seq.stored, window)], self.cache_hbm.conv.at[slot], writes),
        ]


def _unroll(ring_hbm: Ref, entries_vmem: Ref, first: Array, stop: Array, *, origin: Array) -> list[Copy]:
    """Copy a range of positions to a buffer that starts at position `origin`: up to the ring's end, then the rest."""
    size = ring_hbm.shape[0]
    index = lax.rem(first, size)
    before = jnp.minimum(stop - first, size - index)
    after = stop - first - before
    return [
        Copy(ring_hbm.at[pl.ds(index, before)], entries_vmem.at[pl.ds(first - origin, before)], before > 0),
        Copy(ring_hbm.at[pl.ds(0, after)], entries_vmem.at[pl.ds(first - origin + before, after)], after > 0),
    ]
