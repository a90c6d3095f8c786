"""The formats in which checkpoints store a matrix, and the arrays in which the devices hold each."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from vllm_ironwood.specs.arrays import ITEM_BYTES, ArraySpec

SCALE_BLOCK = 128  # the side of the square of FP8 weights that share a scale
VALUES_PER_WORD = 8  # of 4 bits
STEPS_PER_WORD = 4


class Format(StrEnum):
    PLAIN = "unquantised"
    FP8_BLOCKS = "block-scaled FP8"
    FP8_CHANNEL = "per-channel FP8"
    FP8_TENSOR = "per-tensor FP8"
    NVFP4 = "NVFP4"  # E2M1, with an E4M3 scale for each 16 inputs and a float32 one for the tensor
    MXFP4 = "MXFP4"  # E2M1, with a power of two for each 32 inputs
    GPTQ = "GPTQ"  # this and the next three are 4-bit integers, with a scale and a zero point for each group of inputs
    GPTQ_V2 = "GPTQ v2"
    AWQ = "AWQ"
    INT4 = "INT4"  # as compressed-tensors packs it
    MIXED = "mixed"  # of a stack whose layers differ

    @property
    def is_fp8(self) -> bool:
        return self in (Format.FP8_BLOCKS, Format.FP8_CHANNEL, Format.FP8_TENSOR)

    @property
    def is_integer(self) -> bool:
        """No kernel takes these, so they are widened while they load."""
        return self in (Format.GPTQ, Format.GPTQ_V2, Format.AWQ, Format.INT4)

    @property
    def group(self) -> int:
        """The inputs that share a scale in a format of 4-bit floats, and 0 in any other."""
        return {Format.NVFP4: 16, Format.MXFP4: 32}.get(self, 0)


class Encoding(NamedTuple):
    """How a checkpoint stores one matrix. The last two are for integers."""

    format: Format
    group: int = 0  # the inputs that share a scale; 0 for all of them
    symmetric: bool = False  # whether every zero point is in the middle

    def __str__(self) -> str:
        return f"{self.format} in groups of {self.group}" if self.group else self.format


UNQUANTISED = Encoding(Format.PLAIN)


@dataclass(frozen=True)
class Form:
    """How the devices hold a matrix. `kernels/matrix.py` and `kernels/fp4.py` say what the arrays mean."""

    format: Format
    dtype: str  # of unquantised weights
    takes_fp8: bool = False  # whether the activations that it multiplies are rounded to FP8

    @property
    def weight_bytes(self) -> float:
        """Of one weight, without the scales that cover whole blocks or columns."""
        if self.format.group:
            return 1 / 2 + 1 / self.format.group
        return 1 if self.format.is_fp8 else ITEM_BYTES[self.dtype]

    @property
    def is_by_channel(self) -> bool:
        """Whether it has a scale for each column, and yet takes activations of any type."""
        return self.format is Format.FP8_CHANNEL and not self.takes_fp8

    def __str__(self) -> str:
        if self.format.is_fp8:
            return "FP8 by column" if self.takes_fp8 else "FP8 by channel" if self.is_by_channel else "FP8 in blocks"
        return f"{self.format}{' in steps' * self.takes_fp8}" if self.format.group else f"{self.dtype} weights"

    def arrays(self, inputs: int, outputs: int) -> dict[str, ArraySpec]:
        columns = ArraySpec((1, outputs), "float32")
        if self.format is Format.PLAIN:
            return {"values": ArraySpec((inputs, outputs), self.dtype)}
        if self.format.is_fp8:
            blocks = ArraySpec((inputs // SCALE_BLOCK, outputs // SCALE_BLOCK), "float32")
            values = ArraySpec((inputs, outputs), "float8_e4m3fn")
            return {"values": values, "scales": columns if self.takes_fp8 or self.is_by_channel else blocks}
        words = ArraySpec((inputs // VALUES_PER_WORD, outputs), "uint32")
        groups = inputs // self.format.group
        if self.takes_fp8:
            steps = ArraySpec((groups // STEPS_PER_WORD, outputs), "uint32")
            return {"values": words, "scales": columns, "groups": steps}
        if self.format is Format.MXFP4:
            return {"values": words, "groups": ArraySpec((groups, outputs), "float8_e8m0fnu")}
        return {"values": words, "scales": columns, "groups": ArraySpec((groups, outputs), "float8_e4m3fn")}
