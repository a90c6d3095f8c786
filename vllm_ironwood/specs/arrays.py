"""Arrays' shapes and types, for arithmetic that needs no JAX. A TPU holds the last two axes in register-sized tiles."""

import math
from dataclasses import dataclass

SUBLANES = 8
LANES = 128
PACKED_ROWS = 16  # of bfloat16
ITEM_BYTES = {"float32": 4, "int32": 4, "uint32": 4, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e8m0fnu": 1, "uint8": 1}


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str  # a key of ITEM_BYTES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def largest_divisor(size: int, *, step: int, limit: int) -> int:
    """The largest multiple of `step` that divides `size` and is at most `limit`; or else `step`."""
    return max((tile for tile in range(step, min(size, limit) + 1, step) if size % tile == 0), default=step)
