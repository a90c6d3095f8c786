"""The vision tower's tiles."""

from vllm_ironwood.specs import LANES, largest_divisor

TILE_BYTES = 2048  # along the patches: 1,024 of them in bfloat16
CHUNK_QUERIES = 1024  # the scores of one product are this many by CHUNK_KEYS
CHUNK_KEYS = 128
VISION_QUERIES = 128  # that the reference takes at a time


def attention_tiles(queries: int, keys: int, *, item_bytes: int) -> tuple[int, int]:
    if queries % LANES or keys % LANES:
        raise ValueError(f"Cannot tile {queries} queries and {keys} keys; pad both to a multiple of {LANES}.")
    most = TILE_BYTES // item_bytes
    return largest_divisor(queries, step=LANES, limit=most), largest_divisor(keys, step=LANES, limit=most)
