"""Structured outputs. vLLM gives a bit per token for each constrained request; the devices keep them by seat.

With drafts a request has a mask for each token of its row, and the masks of all seats for one token lie together.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.specs.deployment import Deployment

BITS = 32
MASKS_PER_TRANSFER = 32  # 1 MB, where the masks of all 512 seats would be 16 MB a step


def mask_transfers(seats: list[int], masks: np.ndarray, deployment: Deployment) -> Iterator[tuple[np.ndarray, ...]]:
    """The arguments of `set_masks`, padded to its shapes."""
    places = [token * deployment.total_seqs + req_idx for req_idx in seats for token in range(deployment.decode_tokens)]
    for first in range(0, len(places), MASKS_PER_TRANSFER):
        some = slice(first, first + MASKS_PER_TRANSFER)
        padded_masks = np.zeros((MASKS_PER_TRANSFER, deployment.padded_vocab // BITS), np.int32)
        padded_places = np.full(MASKS_PER_TRANSFER, deployment.decode_tokens * deployment.total_seqs, np.int32)
        padded_masks[: len(masks[some]), : masks.shape[1]] = masks[some]
        padded_places[: len(places[some])] = places[some]
        yield padded_masks, padded_places


def set_masks(masks: Array, new_masks: Array, places: Array) -> Array:
    return masks.at[places].set(new_masks, mode="drop")


def allowed_tokens(masks: Array) -> Array:
    """i32[seats, words] as bool[seats, 32 * words], lowest bit first."""
    return ((masks[:, :, None] >> jnp.arange(BITS)) & 1).astype(bool).reshape(len(masks), -1)
