"""The vision tower's tiles and memory. Bytes are for one device."""

from vllm_ironwood.specs.arrays import ITEM_BYTES
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.tiles import LANES, largest_divisor

TILE_BYTES = 2048  # along the patches: 1,024 of them in bfloat16
CHUNK_QUERIES, CHUNK_KEYS = 1024, 128  # the scores of one product


def attention_tiles(queries: int, keys: int, *, item_bytes: int) -> tuple[int, int]:
    if queries % LANES or keys % LANES:
        raise ValueError(f"Cannot tile {queries} queries and {keys} keys; pad both to a multiple of {LANES}.")
    most = TILE_BYTES // item_bytes
    return largest_divisor(queries, step=LANES, limit=most), largest_divisor(keys, step=LANES, limit=most)


def encoder_cache_bytes(deployment: Deployment) -> int:
    """The tokens of the pictures that have been encoded."""
    return deployment.encoder_cache_size // deployment.devices * deployment.model.hidden * ITEM_BYTES[deployment.dtype]


def encoding_bytes(deployment: Deployment) -> int:
    """The temporaries of the largest batch: every patch's key and value, as gathered and as laid out, and own rows."""
    if not (spec := deployment.model.vision):
        return 0
    patches, item_bytes = deployment.patch_buckets[-1], ITEM_BYTES[deployment.dtype]
    own = patches // deployment.devices * 4 * (spec.patch_values + spec.mlp_width + 6 * spec.hidden)
    return own + patches * item_bytes * (4 * spec.hidden + spec.heads * LANES)
