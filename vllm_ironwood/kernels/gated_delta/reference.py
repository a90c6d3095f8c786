"""The definition: one sequence after another, one token after another, all in float32."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, RecurrentCache, StateSlots, fold, unfold
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.specs import RecurrentLayout

NORM_EPSILON = 1e-6


class Memory(NamedTuple):
    """All that a sequence remembers at one position."""

    state: Array  # f32[value_heads, key_dim, value_dim]
    window: Array  # [taps - 1, channels]: the convolution's last inputs


class Update(NamedTuple):
    """What one token does to the memory. A replay buffer is the same, with a leading axis of replay_tokens."""

    keys: Array  # f32[key_heads, key_dim]
    values: Array  # f32[value_heads, value_dim], corrected
    log_decays: Array  # f32[value_heads]
    conv_inputs: Array  # [channels]


def gated_delta(
    cache: RecurrentCache,
    qkv: Array,
    *,
    conv_weight: Array,
    log_decay: Array,
    beta: Array,
    layer: Array,
    batch: RaggedBatch,
    slots: StateSlots,
) -> tuple[Array, RecurrentCache]:
    """See `pallas.gated_delta`. This takes heads of any size, and any number of tokens."""
    step = _Step(qkv, conv_weight, log_decay, beta, layer, batch, slots)
    value_heads, _, value_dim = cache.states.shape[2:]
    out = jnp.zeros((qkv.shape[0], value_heads * value_dim), qkv.dtype)
    carry = lax.fori_loop(0, batch.num_decodes, step.decode_sequence, (out, cache))
    return lax.fori_loop(batch.num_decodes, batch.num_seqs, step.prefill_sequence, carry)


def advance(
    memory: Memory, x: Array, *, conv_weight: Array, log_decay: Array, beta: Array
) -> tuple[Array, Memory, Update]:
    """Take in one token, x: [channels]. Return its output, the memory after it, and the update that it made."""
    value_heads, key_dim, value_dim = memory.state.shape
    window = jnp.concatenate([memory.window, x[None]])
    qk, v = jnp.split(jax.nn.silu((window * conv_weight).sum(axis=0)), [x.size - value_heads * value_dim])
    qk = normalise(qk.reshape(2, -1, key_dim))
    q, k = jnp.repeat(qk, value_heads // qk.shape[1], axis=1)

    state = jnp.exp(log_decay)[:, None, None] * memory.state
    corrected = beta[:, None] * (v.reshape(value_heads, value_dim) - _read(state, k))
    state = state + k[:, :, None] * corrected[:, None, :]
    out = _read(state, q * key_dim**-0.5)
    return out.ravel().astype(x.dtype), Memory(state, window[1:]), Update(qk[1], corrected, log_decay, x)


def replay(memory: Memory, ring: Update, *, start: Array, stop: Array) -> Memory:
    """Apply the updates of positions start:stop, all at once."""
    size = len(ring.keys)
    positions = start + jnp.arange(size)
    indices = jnp.where(positions < stop, positions % size, size)
    keys, values, log_decays, conv_inputs = (x.at[indices].get(mode="fill", fill_value=0) for x in ring)
    keys = jnp.repeat(keys, values.shape[1] // keys.shape[1], axis=1)
    decays_after = jnp.exp(lax.cumsum(jnp.pad(log_decays[1:], [(0, 1), (0, 0)]), reverse=True))
    values = decays_after[:, :, None] * values
    state = jnp.exp(log_decays.sum(axis=0))[:, None, None] * memory.state
    state = state + jnp.einsum("thk,thv->hkv", keys, values, precision="highest")
    window = lax.dynamic_slice_in_dim(jnp.concatenate([memory.window, conv_inputs]), stop - start, len(memory.window))
    return Memory(state, window)


def normalise(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + NORM_EPSILON)


def _read(state: Array, vectors: Array) -> Array:
    return jnp.einsum("hk,hkv->hv", vectors, state, precision="highest")


@dataclass(frozen=True)
class _Step:
    """The arguments that every sequence reads."""

    qkv: Array
    conv_weight: Array
    log_decay: Array
    beta: Array
    layer: Array
    batch: RaggedBatch
    slots: StateSlots

    def prefill_sequence(self, seq: Array, carry: tuple[Array, RecurrentCache]) -> tuple[Array, RecurrentCache]:
        def take(token: Array, carry: tuple[Array, Memory]) -> tuple[Array, Memory]:
            out, memory = carry
            result, memory, _ = self.advance(memory, token)
            return out.at[token].set(result), memory

        out, cache = carry
        out, memory = lax.fori_loop(
            self.batch.starts[seq], self.batch.starts[seq + 1], take, (out, self.load(cache, seq))
        )
        return out, self.store(cache, seq, memory)

    def decode_sequence(self, seq: Array, carry: tuple[Array, RecurrentCache]) -> tuple[Array, RecurrentCache]:
        def take(token: Array, carry: tuple[Array, Memory, Update]) -> tuple[Array, Memory, Update]:
            out, memory, ring = carry
            result, memory, update = self.advance(memory, token)
            index = (context + token - first) % len(ring.keys)
            return out.at[token].set(result), memory, jax.tree.map(lambda x, new: x.at[index].set(new), ring, update)

        out, cache = carry
        first = self.batch.starts[seq]
        context = self.batch.context[seq]
        stored = self.slots.stored[seq]
        stored_memory = self.load(cache, seq)
        ring = self.load_ring(cache, seq)
        memory = replay(stored_memory, ring, start=stored, stop=context)
        out, _, ring = lax.fori_loop(first, self.batch.starts[seq + 1], take, (out, memory, ring))
        cache = self.store(cache, seq, replay(stored_memory, ring, start=stored, stop=self.slots.write_at[seq]))
        return out, self.store_ring(cache, seq, ring)

    def advance(self, memory: Memory, token: Array) -> tuple[Array, Memory, Update]:
        x = self.qkv[token]
        return advance(memory, x, conv_weight=self.conv_weight, log_decay=self.log_decay[token], beta=self.beta[token])

    def load(self, cache: RecurrentCache, seq: Array) -> Memory:
        slot = self.layer, self.slots.read[seq]
        memory = Memory(cache.states[slot].astype(jnp.float32), unfold(cache.conv[slot], self.qkv.shape[1]))
        return jax.tree.map(lambda x: jnp.where(self.slots.stored[seq] > 0, x, 0), memory)

    def store(self, cache: RecurrentCache, seq: Array, memory: Memory) -> RecurrentCache:
        write = self.slots.write[seq]
        slot = self.layer, jnp.where(write == NULL_STATE_SLOT, cache.states.shape[1], write)  # past the end
        return replace(
            cache,
            states=cache.states.at[slot].set(memory.state.astype(cache.states.dtype), mode="drop"),
            conv=cache.conv.at[slot].set(fold(memory.window), mode="drop"),
        )

    def load_ring(self, cache: RecurrentCache, seq: Array) -> Update:
        place = self.layer, self.batch.req_indices[seq]
        layout = cache.layout(self.qkv.shape[1])
        updates = unpack_updates(cache.replay_updates[place], layout)
        return Update(*updates, unfold(cache.replay_conv[place], layout.conv_channels))

    def store_ring(self, cache: RecurrentCache, seq: Array, ring: Update) -> RecurrentCache:
        place = self.layer, self.batch.req_indices[seq]
        updates = pack_updates(ring.keys, ring.values, ring.log_decays)
        return replace(
            cache,
            replay_updates=cache.replay_updates.at[place].set(updates),
            replay_conv=cache.replay_conv.at[place].set(fold(ring.conv_inputs)),
        )


def pack_updates(keys: Array, values: Array, log_decays: Array) -> Array:
    """Replay entries: each token's keys, corrected values and log decays, from arrays [tokens, heads, ...].

    The values go in the order that decoding wants: every key head's first value head, then every second one, and so on.
    """
    tokens, key_heads, _ = keys.shape
    values = values.reshape(tokens, key_heads, -1, values.shape[-1]).swapaxes(1, 2)
    return fold(jnp.concatenate([x.reshape(tokens, -1) for x in (keys, values, log_decays)], axis=1))


def unpack_updates(updates: Array, layout: RecurrentLayout) -> tuple[Array, Array, Array]:
    """The inverse of `pack_updates`."""
    tokens = len(updates)
    ends = [layout.key_heads * layout.key_dim, layout.update_width - layout.value_heads]
    keys, values, log_decays = jnp.split(unfold(updates, layout.update_width), ends, axis=1)
    values = values.reshape(tokens, layout.head_ratio, layout.key_heads, -1).swapaxes(1, 2)
    return keys.reshape(tokens, layout.key_heads, -1), values.reshape(tokens, layout.value_heads, -1), log_decays
