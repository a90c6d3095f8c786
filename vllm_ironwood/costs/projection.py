"""Tiles for the projection by 4-bit or block-scaled FP8 weights."""

from vllm_ironwood.specs import PACKED_ROWS, SCALE_BLOCK, SUBLANES, Format, largest_divisor

# A weight tile is then 1 MiB. The kernel's body is unrolled over a tile, so larger ones cost compile time.
MOST_TOKENS = 256
MOST_INPUTS = 512
MOST_OUTPUTS = 2048
FP4_INPUTS = SUBLANES * Format.MXFP4.group  # a tile has whole sublanes of scales, or else all of them


def projection_tiles(tokens: int, inputs: int, outputs: int, *, is_fp4: bool) -> tuple[int, int, int]:
    """Return a tile's tokens, inputs and outputs. Each divides its axis."""
    if tokens % PACKED_ROWS:
        raise ValueError(f"Cannot tile a projection of {tokens} tokens; pad them to a multiple of {PACKED_ROWS}.")
    step = FP4_INPUTS if is_fp4 else SCALE_BLOCK
    depth = inputs if inputs % step else largest_divisor(inputs, step=step, limit=MOST_INPUTS)
    return (
        largest_divisor(tokens, step=PACKED_ROWS, limit=MOST_TOKENS),
        depth,
        largest_divisor(outputs, step=SCALE_BLOCK, limit=MOST_OUTPUTS * MOST_INPUTS // max(depth, MOST_INPUTS)),
    )
