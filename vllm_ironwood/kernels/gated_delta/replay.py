"""The delta rule from a stored state and the updates since, without forming the state in between.

A state is S = decay * stored + sum over j of keys[j] (outer) values[j], so x @ S needs only x @ stored and the dot
products of x with the keys. Nothing is rounded below float32.

Key heads lie along sublanes. The `ratio` value heads that share each of them lie along an axis before that, so that a
key's dot product broadcasts over its value heads for free.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.gated_delta.copies import Ref
from vllm_ironwood.specs import SUBLANES, round_up


class Pending(NamedTuple):
    """A run of tokens, summed up as above."""

    decay: Array  # f32[ratio, key_heads, 1]
    keys: Array  # f32[tokens, key_heads, key_dim]
    values: Array  # f32[tokens, ratio, key_heads, value_dim]: corrected, and decayed to the end of the run

    @classmethod
    def of(cls, updates: Array, count: Array, *, ratio: int, key_heads: int) -> "Pending":
        """From the first `count` entries of a replay buffer; the others may hold anything."""
        updates = jnp.where(lax.broadcasted_iota(jnp.int32, updates.shape, 0) < count, updates, 0)
        keys, *values, rest = jnp.split(updates, [key_heads * (1 + part) for part in range(1 + ratio)], axis=1)
        log_decays = [jnp.zeros_like(rest[0, :1])]  # over the last 0, 1, 2, ... tokens
        for token in reversed(range(len(updates))):
            log_decays.append(log_decays[-1] + rest[token, :1])
        decays = _by_head(jnp.exp(jnp.stack(log_decays[::-1])), ratio, key_heads)
        return cls(decays[0], keys, decays[1:] * jnp.stack(values, axis=1))


def advance_tokens(
    stored_vmem: Ref,  # [value_heads, key_dim, value_dim]
    pending: Pending,
    q: Array,  # f32[tokens, key_heads, key_dim]
    k: Array,  # f32[tokens, key_heads, key_dim]
    v: Array,  # f32[tokens, ratio, key_heads, value_dim]
    *,
    log_decay: Array,  # f32[tokens, 1, 128]: a value head in each lane
    beta: Array,  # f32[tokens, 1, 128]
) -> tuple[Array, Array]:
    """Return the outputs and the corrected values, both shaped as `v`."""
    tokens, ratio, key_heads, _ = v.shape
    decay = _by_head(jnp.exp(log_decay), ratio, key_heads)
    beta = _by_head(beta, ratio, key_heads)
    probes = jnp.concatenate([q, k])

    def read_update(key: Array, value: Array) -> Array:
        return (probes * key).sum(axis=-1, keepdims=True)[:, None] * value

    reads = pending.decay * _read_stored(stored_vmem, probes) + add_up(map(read_update, pending.keys, pending.values))
    outputs = []
    corrected = []
    for token in range(tokens):
        reads = decay[token] * reads
        corrected.append(beta[token] * (v[token] - reads[tokens + token]))
        reads = reads + read_update(k[token], corrected[token])
        outputs.append(reads[token])
    return jnp.stack(outputs), jnp.stack(corrected)


def apply_pending(stored: Array, pending: Pending) -> Array:
    """The state itself, f32[value_heads, key_dim, value_dim]."""
    _, ratio, key_heads, dim = pending.values.shape
    values = jnp.concatenate(jnp.unstack(pending.values, axis=1), axis=2)
    k0, k1, k2 = _parts(_by_key_head(pending.keys))
    v0, v1, v2 = _parts(_by_key_head(values))
    # The six products that matter in float32 lie end to end along the contraction, and so take one pass.
    keys = jnp.concatenate([k0, k0, k0, k1, k1, k2], axis=1).swapaxes(1, 2)
    change = _dot(keys, jnp.concatenate([v0, v1, v2, v0, v1, v0], axis=1))
    change = jnp.stack(jnp.split(change, ratio, axis=2), axis=1)
    decay = jnp.stack(list(jnp.broadcast_to(pending.decay, (ratio, key_heads, dim))[:, :, None]), axis=1)
    return (decay * stored.reshape(change.shape) + change).reshape(stored.shape)


def add_up(terms: Iterable[Array]) -> Array:
    """As `sum`, whose first addition, to zero, the compiler must keep."""
    return functools.reduce(jnp.add, terms)


def _read_stored(stored_vmem: Ref, probes: Array) -> Array:
    """Each probe, [probes, key_heads, key_dim], times its heads' states: [probes, ratio, key_heads, value_dim]."""
    count, key_heads, _ = probes.shape
    ratio = stored_vmem.shape[0] // key_heads
    reads = []
    for head, rows in enumerate(jnp.concatenate(_parts(_by_key_head(probes)), axis=1)):
        # A key head's states side by side fill the matrix unit's width.
        states = jnp.concatenate(list(stored_vmem[head * ratio : (head + 1) * ratio]), axis=1)
        reads.append(add_up(jnp.split(add_up(_dot(rows, part) for part in _parts(states)), 3)))
    return jnp.stack(jnp.split(jnp.stack(reads).swapaxes(0, 1)[:count], ratio, axis=2), axis=1)


def _by_head(lanes: Array, ratio: int, key_heads: int) -> Array:
    """[tokens, 1, 128], with a value head in each lane, as [tokens, ratio, key_heads, 1]."""
    shape = ratio, key_heads, lanes.shape[-1]
    member, key_head, lane = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    return jnp.where(lane == key_head * ratio + member, lanes[:, None], 0).sum(axis=-1, keepdims=True)


def _by_key_head(x: Array) -> Array:
    """[tokens, key_heads, width] as [key_heads, tokens, width], with zeros up to a whole tile of tokens."""
    return jnp.pad(x, [(0, round_up(len(x), SUBLANES) - len(x)), (0, 0), (0, 0)]).swapaxes(0, 1)


def _parts(x: Array) -> list[Array]:
    """Arrays that sum to `x` exactly, each of which bfloat16 holds exactly."""
    if x.dtype == jnp.bfloat16:
        return [x]
    high = x.astype(jnp.bfloat16).astype(jnp.float32)
    rest = x - high
    middle = rest.astype(jnp.bfloat16).astype(jnp.float32)
    return [high, middle, rest - middle]


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
