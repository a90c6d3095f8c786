"""Structured outputs. vLLM gives a bit per token for each constrained request, which the devices keep in a table.

With drafts a request has a mask for each token of its decode, and all requests' masks for one token lie together.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.specs import Deployment

BITS = 32
MASKS_PER_TRANSFER = 32  # 1 MB, where the masks of all 512 requests would be 16 MB a step


def mask_transfers(req_indices: list[int], masks: np.ndarray, deployment: Deployment) -> Iterator[tuple]:
    """The arguments of `set_masks`, padded to its shapes."""
    rows = [token * deployment.total_seqs + i for i in req_indices for token in range(deployment.decode_tokens)]
    for first in range(0, len(rows), MASKS_PER_TRANSFER):
        some = slice(first, first + MASKS_PER_TRANSFER)
        padded_masks = np.zeros((MASKS_PER_TRANSFER, deployment.padded_vocab // BITS), np.int32)
        padded_rows = np.full(MASKS_PER_TRANSFER, deployment.decode_tokens * deployment.total_seqs, np.int32)
        padded_masks[: len(masks[some]), : masks.shape[1]] = masks[some]
        padded_rows[: len(rows[some])] = rows[some]
        yield padded_masks, padded_rows


def set_masks(masks: Array, new_masks: Array, rows: Array) -> Array:
    return masks.at[rows].set(new_masks, mode="drop")


def allowed_tokens(masks: Array) -> Array:
    """i32[seqs, words] as bool[seqs, 32 * words], lowest bit first."""
    return ((masks[:, :, None] >> jnp.arange(BITS)) & 1).astype(bool).reshape(len(masks), -1)
