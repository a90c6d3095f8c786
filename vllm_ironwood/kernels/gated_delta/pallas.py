"""The gated delta rule on a TPU: one kernel for decodes, and one for prefills."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.costs.gated_delta import TILE_TOKENS
from vllm_ironwood.kernels.arguments import check_array
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.decode import decode
from vllm_ironwood.kernels.gated_delta.prefill import prefill
from vllm_ironwood.kernels.gated_delta.table import pack_table
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import IRONWOOD, Target
from vllm_ironwood.specs import LANES, RecurrentLayout, folded_shape, round_up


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
    target: Target = IRONWOOD,
) -> tuple[Array, RecurrentCache]:
    """Causal convolution, SiLU, L2 norm of queries and keys, and the gated delta rule, for one layer on one device.

    Return the output, [tokens, value_heads * 128] in qkv's type and zero on padding, and the cache after the step.
    `RecurrentCache` gives the cache's layout, and `StateSlots` the rules for reading and writing states.
    Heads are 128 x 128, and tokens a multiple of 16. To prefill five tokens into state slot 1:

    >>> layout = RecurrentLayout(layers=1, key_heads=1, value_heads=2, key_dim=128, value_dim=128, conv_taps=4,
    ...                          replay_tokens=16, state_dtype="float32", conv_dtype="float32")
    >>> cache = RecurrentCache.zeros(layout, state_slots=2, max_num_seqs=1)
    >>> zero, one = jnp.array([[0], [1]])
    >>> batch = RaggedBatch(starts=jnp.array([0, 5]), context=zero, req_indices=zero, num_decodes=0, num_seqs=1)
    >>> out, cache = gated_delta(
    ...     cache, jnp.ones((16, 512)), conv_weight=jnp.ones((4, 512)), log_decay=-jnp.ones((16, 2)),
    ...     beta=jnp.ones((16, 2)), layer=0, batch=batch, slots=StateSlots(one, zero, one, 5 * one), target=INTERPRETER)
    >>> out.shape, cache.states.shape
    ((16, 256), (1, 2, 2, 128, 128))
    """
    check_array("qkv", qkv, cache.conv.dtype.name, tokens=None, channels=None)
    layout = cache.layout(qkv.shape[1])
    _check_shapes(layout, tokens=len(qkv))
    fits_cache = layout.conv_channels == qkv.shape[1] and folded_shape(qkv.shape[1]) == cache.conv.shape[-2:]
    if not fits_cache or layout.key_heads < 1 or layout.value_heads % layout.key_heads:
        raise ValueError(f"`qkv` has {qkv.shape[1]} channels; pass (2 * key_heads + value_heads) * 128, as in `cache`.")
    check_array("conv_weight", conv_weight, taps=layout.conv_taps, channels=layout.conv_channels)
    for name, gate in (("log_decay", log_decay), ("beta", beta)):
        check_array(name, gate, "float32", tokens=len(qkv), value_heads=layout.value_heads)
    for name, entries in vars(slots).items():
        check_array(f"slots.{name}", entries, "int32", seqs=len(batch.context))
    batch.check()
    if layout.replay_tokens < batch.decode_tokens:
        raise ValueError(f"`cache` cannot hold a decode; make it with replay_tokens={batch.decode_tokens} or more.")
    table = pack_table(layer, batch, slots)
    # f32[tokens, 2 * 128]: a row of lanes for the log decays, and one for the betas.
    gates = jnp.concatenate([jnp.pad(x, [(0, 0), (0, LANES - x.shape[1])]) for x in (log_decay, beta)], axis=1)
    out, cache = prefill(cache, qkv, conv_weight=conv_weight, gates=gates, table=table, target=target)

    # Decodes come first, so only these tokens can be theirs.
    front = min(len(qkv), round_up(len(batch.context) * batch.decode_tokens, TILE_TOKENS))
    decode_front = partial(decode, conv_weight=conv_weight, table=table, decode_tokens=batch.decode_tokens)
    decoded, cache = decode_front(cache, qkv[:front], gates=gates[:front], target=target)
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
