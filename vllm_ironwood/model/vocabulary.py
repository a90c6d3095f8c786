"""Tokens in and logits out. Each device holds a slice of the vocabulary, and serves every rank from it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.parallel.rank import layout_here


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VocabularyWeights:
    embedding: Array
    head: Array | None = None  # None when it is tied to the embedding
    head_scales: Array | None = None  # of a quantised head's rows; multiplied in, they would round it


def embed(weights: VocabularyWeights, token_ids: Array, encoder_cache: Array | None) -> Array:
    """Turn all ranks' token_ids, i32[ranks, tokens], into this device's [own tokens, hidden].

    Ids past the vocabulary index `encoder_cache`, the embeddings of images and videos, which is split in the same way.
    """
    found = _look_up(weights.embedding, token_ids.reshape(-1))
    if encoder_cache is not None:
        found += _look_up(encoder_cache, token_ids.reshape(-1) - len(weights.embedding) * lax.axis_size(ALL_AXES))
    return lax.psum_scatter(found, ALL_AXES, tiled=True) if layout_here().shards_tokens else lax.psum(found, ALL_AXES)


def _look_up(table: Array, ids: Array) -> Array:
    """An id whose row is on another device gets zeros."""
    rows = ids - own_token_ids(len(table))[0]
    here = (rows >= 0) & (rows < len(table))
    return jnp.where(here[:, None], table[jnp.where(here, rows, 0)], 0)


def logits_of(weights: VocabularyWeights, hidden: Array, indices: Array, *, vocab: int) -> Array:
    """Return this slice's logits, f32[ranks * n, slice], for n tokens of every rank.

    hidden: this rank's [tokens, hidden]; indices: i32[ranks * n], rank by rank.
    """
    own_indices = indices.reshape(lax.axis_size("dp"), -1)[lax.axis_index("dp")]
    head = weights.embedding if weights.head is None else weights.head
    logits = dot(lax.all_gather(hidden[own_indices], "dp", tiled=True), head.T)
    if weights.head_scales is not None:
        logits *= weights.head_scales
    return jnp.where(own_token_ids(len(head)) < vocab, logits, -jnp.inf)


def own_token_ids(width: int) -> Array:
    """The ids in this device's slice, i32[width]."""
    return lax.axis_index(ALL_AXES) * width + jnp.arange(width)
