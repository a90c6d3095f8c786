"""The gated delta rule over a split chunk.

The rule is affine in the state S that a slice starts from: the state after it is M S + E, and its outputs are A S + B.
The kernel gives E and B from a state of zeros, and M and A from the identity with values of zero. The ranks then chain
their M and E, each for some of the heads, to find every slice's S.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels import Kernels, RaggedBatch, RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.cache import fold
from vllm_ironwood.parallel.context.split import Split, one_prefill, without_slice
from vllm_ironwood.specs import round_up

FROM_ZEROS, FROM_IDENTITY = 1, 2  # the slots of a slice's own pool


def gated_delta(
    kernels: Kernels,
    split: Split,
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
    gates = {"log_decay": log_decay, "beta": beta}
    others, cache = kernels.gated_delta(
        cache, qkv, conv_weight=conv_weight, **gates, layer=layer, batch=without_slice(batch), slots=slots
    )
    read = layer, slots.read[split.seq]
    has_state = split.is_owner & (split.chunk_context > 0)
    first_state, first_window = (jnp.where(has_state, pool[read], 0) for pool in (cache.states, cache.conv))
    qkv = split.own_slice(qkv)
    gates = {name: split.own_slice(gate) for name, gate in gates.items()}

    def run_slice(pool: RecurrentCache, slot: int, conv_weight: Array) -> tuple[Array, RecurrentCache]:
        """A context of 1 stands for any but 0, with which the kernel would not read the slot."""
        own_slice = one_prefill(split.tokens[split.member], context=jnp.int32(1))
        ids = jnp.array([slot], jnp.int32)
        in_place = StateSlots(read=ids, stored=own_slice.context, write=ids, write_at=1 + own_slice.starts[1:])
        return kernels.gated_delta(
            pool, qkv, conv_weight=conv_weight, **gates, layer=jnp.int32(0), batch=own_slice, slots=in_place
        )

    pool = _pool_of_slice(cache, _window_before(split, qkv, first_window), channels=qkv.shape[1])
    is_value = jnp.arange(qkv.shape[1]) >= qkv.shape[1] - others.shape[1]
    b, pool = run_slice(pool, FROM_ZEROS, conv_weight)
    a, pool = run_slice(pool, FROM_IDENTITY, jnp.where(is_value, 0, conv_weight))
    e = pool.states[0, FROM_ZEROS]
    m = pool.states[0, FROM_IDENTITY]
    state = _state_before(split, m, jnp.where(split.is_owner, first_state, e))

    write = layer, jnp.where(split.is_owner, slots.write[split.seq], cache.states.shape[1])  # past the end
    cache = replace(
        cache,
        states=cache.states.at[write].set(_advance(m, state, e).astype(cache.states.dtype), mode="drop"),
        conv=cache.conv.at[write].set(pool.conv[0, FROM_ZEROS], mode="drop"),
    )
    return split.join(others, (_read(a, state) + b).astype(b.dtype)), cache


def _pool_of_slice(cache: RecurrentCache, window: Array, *, channels: int) -> RecurrentCache:
    layout = replace(cache.layout(channels), layers=1, state_dtype="float32")
    pool = RecurrentCache.zeros(layout, state_slots=3, max_num_seqs=1)
    states = pool.states.at[0, FROM_IDENTITY].set(jnp.eye(layout.key_dim))
    return replace(pool, states=states, conv=jnp.broadcast_to(window, pool.conv.shape))


def _window_before(split: Split, qkv: Array, first_window: Array) -> Array:
    """The convolution's last inputs before this rank's slice: from other slices' ends, or the owner's stored ones."""
    width = len(first_window)
    tail_starts = jnp.maximum(split.tokens - width, 0)
    tail = fold(lax.dynamic_slice_in_dim(qkv, tail_starts[split.member], width))
    inputs = split.all_gather(jnp.where(split.is_owner, first_window, tail))
    offsets = jnp.arange(width)
    positions = (split.context + tail_starts)[:, None] + offsets
    positions = jnp.where(offsets < split.tokens[:, None], positions, split.longest)  # padding is never wanted
    positions = positions.at[split.owner].set(split.chunk_context - width + offsets)
    wanted = split.context[split.member] - width + offsets
    return inputs.reshape(-1, *tail.shape[1:])[(positions.ravel() == wanted[:, None]).argmax(axis=1)]


def _state_before(split: Split, m: Array, e: Array) -> Array:
    """The owner passes the chunk's first state as `e`: its own slice is the last, which no other depends on."""
    heads = len(m)
    padding = [(0, round_up(heads, split.size) - heads), (0, 0), (0, 0)]
    by_member = [jnp.pad(x, padding).reshape(split.size, -1, *x.shape[1:]) for x in (m, e)]
    m, e = split.all_to_all(jnp.stack(by_member, axis=1)).swapaxes(0, 1)
    state = e[split.owner]
    states = []
    for member in range(split.size):
        states.append(state)
        state = jnp.where(member == split.owner, state, _advance(m[member], state, e[member]))
    before = split.all_to_all(jnp.stack(states).at[split.owner].set(state))
    return before.reshape(-1, *before.shape[2:])[:heads]


def _advance(m: Array, state: Array, e: Array) -> Array:
    return jnp.einsum("hij,hjv->hiv", m, state, precision="highest") + e


def _read(a: Array, state: Array) -> Array:
    """A S, f32[tokens, value_heads * value_dim]. Like the kernel, it reads the state in the activations' type."""
    precision = "highest" if a.dtype == jnp.float32 else None
    by_head = a.reshape(len(a), len(state), -1)
    out = jnp.einsum(
        "thk,hkv->thv", by_head, state.astype(a.dtype), precision=precision, preferred_element_type=jnp.float32
    )
    return out.reshape(len(a), -1)
