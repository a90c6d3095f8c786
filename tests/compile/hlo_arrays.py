"""The arrays that a compiled program's operations leave, read from their result types."""

import math
import re
from dataclasses import dataclass

from vllm_ironwood.compilation.hlo import Operation

_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([\d,]*)\](\{[^}]*\})?")


@dataclass(frozen=True)
class Array:
    dtype: str  # as XLA spells it: bf16
    bits: int
    shape: tuple[int, ...]
    layout: str  # such as {1,0:T(8,128)}

    @property
    def in_hbm(self) -> bool:
        """The compiler keeps some arrays in VMEM, SMEM or semaphores instead."""
        return "S(" not in self.layout

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8


def results_of(operation: Operation) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, int(bits or 8), tuple(int(size) for size in shape.split(",") if size), layout)
        for dtype, bits, shape, layout in _ARRAY.findall(operation.result_type)
    )
