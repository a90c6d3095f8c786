"""The gated delta rule on a TPU: one kernel for the decode rows, and one for the prefill rows."""

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.gated_delta import TILE_TOKENS
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.decode import decode
from vllm_ironwood.kernels.gated_delta.prefill import prefill
from vllm_ironwood.kernels.gated_delta.rows import pack_table
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout
from vllm_ironwood.specs.tiles import LANES, round_up


def gated_delta(
    cache: RecurrentCache,
    qkv: Array,  # [tokens, channels]: every query head, then every key head, then every value head
    *,
    conv_weight: Array,  # f32[taps, channels]: the last tap multiplies the current token
    log_decay: Array,  # f32[tokens, value_heads]
    beta: Array,  # f32[tokens, value_heads]
    layer: Array,  # i32[]
    batch: RaggedBatch,
    slots: StateSlots,
    target: Target,
) -> tuple[Array, RecurrentCache]:
    """Return the output, [tokens, value_heads * value_dim] and zero on padding, and the cache after the step."""
    _check_shapes(cache.layout(qkv.shape[1]), tokens=len(qkv))
    table = pack_table(layer, batch, slots)
    # f32[tokens, 2 * 128]: a row of lanes for the log decays, and one for the betas.
    gates = jnp.concatenate([jnp.pad(x, [(0, 0), (0, LANES - x.shape[1])]) for x in (log_decay, beta)], axis=1)
    out, cache = prefill(cache, qkv, conv_weight=conv_weight, gates=gates, table=table, target=target)

    # Decode rows come first, so only these tokens can be theirs.
    front = min(len(qkv), round_up(len(batch.context) * batch.decode_tokens, TILE_TOKENS))
    decoded, cache = decode(
        cache,
        qkv[:front],
        conv_weight=conv_weight,
        gates=gates[:front],
        table=table,
        decode_tokens=batch.decode_tokens,
        target=target,
    )
    is_decode = jnp.arange(front) < batch.starts[batch.num_decodes]
    merged = jnp.where(is_decode[:, None], decoded, out[:front])
    # Without the barrier XLA would merge in the decode kernel's layout, and copy the other output to it through HBM.
    merged = lax.optimization_barrier(jnp.where(batch.token_is_real(front)[:, None], merged, 0))
    return out.at[:front].set(merged), cache


def _check_shapes(layout: RecurrentLayout, *, tokens: int) -> None:
    remedy = "use the reference of gated_delta"
    if (layout.key_dim, layout.value_dim) != (LANES, LANES):
        raise ValueError(
            f"The gated delta kernel needs linear attention heads of {LANES} x {LANES}, "
            f"not {layout.key_dim} x {layout.value_dim}; {remedy}."
        )
    if layout.value_heads > LANES:
        raise ValueError(
            f"The gated delta kernel takes at most {LANES} value heads on a device, not {layout.value_heads}; {remedy}."
        )
    if tokens % TILE_TOKENS:
        raise ValueError(
            f"The gated delta kernel cannot take {tokens} tokens; pad them to a multiple of {TILE_TOKENS}."
        )
