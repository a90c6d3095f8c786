"""The checkpoint's draft head (MTP): from position i's hidden state and token i + 1, it guesses token i + 2.

It is one attention layer, whose pages follow the model's own in the pool.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels import Matrix, PagedCache
from vllm_ironwood.model.attention import AttentionWeights, attention, keys_and_values
from vllm_ironwood.model.moe import FeedForwardWeights, feed_forward
from vllm_ironwood.model.norm import centred_norm, input_norm
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.rank import all_tokens, own_tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DraftWeights:
    embedding_norm: Array
    hidden_norm: Array
    merge: Matrix  # never quantised
    mixer_norm: Array
    attention: AttentionWeights
    feed_forward_norm: Array
    feed_forward: FeedForwardWeights
    final_norm: Array


def draft_head(
    weights: DraftWeights, pages: PagedCache, *, hidden: Array, following: Array, step: Step
) -> tuple[Array, PagedCache]:
    """`following` holds the next tokens' embeddings. The result stands in for those tokens' hidden states."""
    eps = step.model.norm_eps
    layer = jnp.int32(0)
    cache_layer = jnp.int32(step.model.attention_layers)
    x = _merge(weights, hidden=hidden, following=following, step=step)
    normed = input_norm(weights.mixer_norm, x, eps=eps)
    mixed, pages = attention(weights.attention, pages, normed, layer=layer, cache_layer=cache_layer, step=step)
    x += mixed
    fed, _ = feed_forward(
        weights.feed_forward, input_norm(weights.feed_forward_norm, x, eps=eps), layer=layer, step=step
    )
    x += fed
    return all_tokens(centred_norm(weights.final_norm, x, eps=eps), step.kernels), pages


def store_draft_keys(
    weights: DraftWeights, pages: PagedCache, *, hidden: Array, following: Array, step: Step
) -> PagedCache:
    """All that `draft_head` would leave behind. Being one layer, it needs neither attention nor experts for that."""
    x = _merge(weights, hidden=hidden, following=following, step=step)
    normed = all_tokens(input_norm(weights.mixer_norm, x, eps=step.model.norm_eps), step.kernels)
    k, v = keys_and_values(weights.attention, normed, layer=jnp.int32(0), step=step)
    layer = jnp.int32(step.model.attention_layers)
    return step.kernels.append_pages(pages, k=k, v=v, page_table=step.page_table, layer=layer, batch=step.batch)


def _merge(weights: DraftWeights, *, hidden: Array, following: Array, step: Step) -> Array:
    hidden = own_tokens(hidden)
    following = centred_norm(weights.embedding_norm, following, eps=step.model.norm_eps)
    hidden = centred_norm(weights.hidden_norm, hidden, eps=step.model.norm_eps)
    return step.kernels.project(weights.merge, jnp.concatenate([following, hidden], axis=1), layer=jnp.int32(0))
