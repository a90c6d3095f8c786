"""One call of an operation, with its inputs, its limit on error and its floor on time."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from vllm_ironwood.specs import Chip

# Sums are taken in different orders, and a TPU approximates exponentials and quotients, so half of the digits count.
FLOAT32_LIMIT = float(ml_dtypes.finfo("float32").eps) ** 0.5


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Every device runs `call(operation, **inputs)`. An operation with a cache takes it first, and returns it last."""

    call: Callable = operator.call
    cache: Any = None  # donated, as in serving
    inputs: dict[str, Any]
    sharded: bool = False  # along the first axis; otherwise each device gets the same inputs
    limit: float  # see `compare.largest_error`
    hbm_bytes: float  # that one device cannot avoid moving, as are the next
    link_bytes: float = 0
    flops: float = 0  # of useful matrix work
    fp8: bool = False

    def floor_seconds(self, chip: Chip) -> float:
        """What the bytes or the matrix work would take at the chip's peak, whichever is longest."""
        hbm_seconds = self.hbm_bytes / chip.hbm_bytes_per_second
        matrix_seconds = self.flops / (chip.fp8_flops_per_second if self.fp8 else chip.bf16_flops_per_second)
        return float(max(hbm_seconds, matrix_seconds, self.link_bytes / chip.link_bytes_per_second))


def roundings(count: int, *dtypes: str) -> float:
    """The relative error of `count` roundings to the narrowest of `dtypes`, each as large as it can be."""
    return max(FLOAT32_LIMIT, *(count * float(ml_dtypes.finfo(dtype).eps) / 2 for dtype in dtypes))
