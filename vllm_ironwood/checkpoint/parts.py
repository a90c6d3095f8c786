"""Runs of stored tensors, and the tensors that make up a matrix in each format."""

import math
from dataclasses import dataclass, replace

from vllm_ironwood.specs.formats import SCALE_BLOCK, Format

FLOATS = ("BF16", "F16", "F32")
FP8, BYTES = ("F8_E4M3",), ("U8",)


@dataclass(frozen=True, slots=True)
class Part:
    """One of `of` equal runs of a stored tensor's elements."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor; a matrix is stored [outputs, inputs]
    dtypes: tuple[str, ...] = FLOATS  # that it may have
    index: int = 0
    of: int = 1
    fills: int = 0  # if the tensor is a single number: how many elements it stands for
    divides: bool = False  # whether that number is a scale's reciprocal
    format: Format = Format.PLAIN  # of a matrix, whose values this is; the next two are its other tensors
    scales: "Part | None" = None
    groups: "Part | None" = None

    @property
    def tensors(self) -> list["Part"]:
        """In the order of a `Matrix`'s arrays."""
        return [part for part in (self, self.scales, self.groups) if part]

    def run(self, index: int, *, of: int) -> "Part":
        scales, groups = (part and part.run(index, of=of) for part in (self.scales, self.groups))
        return replace(self, index=index, of=of, scales=scales, groups=groups)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) == 1 if self.fills else shape == self.shape


def stored_matrix(name: str, shape: tuple[int, ...], *, format: Format, method: str | None) -> Part:
    """`name` is the tensor's in an unquantised checkpoint. In a byte of 4-bit values the earlier input is low."""
    *stack, outputs, inputs = shape
    if format is Format.PLAIN:
        return Part(name, shape)
    if format is Format.FP8_BLOCKS:
        blocks = Part(name + "_scale_inv", (*stack, outputs // SCALE_BLOCK, inputs // SCALE_BLOCK))
        return Part(name, shape, FP8, format=format, scales=blocks)
    if format is Format.FP8_TENSOR:
        return Part(name, shape, FP8, format=format, scales=Part(name + "_scale", (), fills=outputs))

    groups = Part(name + "_scale", (outputs, inputs // format.group), FP8 if format is Format.NVFP4 else BYTES)
    if method == "compressed-tensors":
        packed, scale = name + "_packed", Part(name + "_global_scale", (), fills=outputs, divides=True)
    else:
        packed, scale = name, Part(name + "_scale_2", (), fills=outputs)
    scales = scale if format is Format.NVFP4 else None
    return Part(packed, (outputs, inputs // 2), BYTES, format=format, scales=scales, groups=groups)
