"""The tensors that make up a weight in each format, and the arrays that they are read into."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from vllm_ironwood.checkpoint.checks import EIGHTS, cache_scale_fault, order_fault, zero_point_fault
from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.specs import SCALE_BLOCK, VALUES_PER_WORD, ArraySpec, Encoding, Format, WeightSpec

FLOATS = ("BF16", "F16", "F32", "F64")
FP8 = ("F8_E4M3",)
BYTES = ("U8",)
WORDS = ("I32",)


@dataclass(frozen=True)
class Part:
    suffix: str  # takes the place of "weight" in the unquantised tensor's name
    shape: tuple[int, ...]  # as stored
    dtypes: tuple[str, ...]  # that it may have
    array: ArraySpec  # that it is read into; a single number fills it
    may_be_single: bool = False
    default: Any = field(default=None, compare=False)  # the array's values, if the tensor need not be stored
    fault_in: Callable[[np.ndarray], str | None] | None = None  # see `checks.py`

    def name_in(self, unquantised: str) -> str:
        return unquantised if self.suffix == "weight" else unquantised.removesuffix("weight") + self.suffix

    def fits(self, tensor: StoredTensor | None) -> bool:
        """A vector may have any axes of one."""
        if tensor is None:
            return self.default is not None
        if tensor.dtype not in self.dtypes:
            return False
        if tensor.shape == self.shape:
            return True
        sides = _long_sides(tensor.shape)
        return (len(sides) < 2 and sides == _long_sides(self.shape)) or (self.may_be_single and not sides)


def parts_of(weight: WeightSpec, encoding: Encoding, *, method: str | None, dtype: str = "float32") -> dict[str, Part]:
    """By their roles in `unpack.py`. Unquantised values are read as `dtype`."""
    outputs = weight.shape[0]
    inputs = math.prod(weight.shape[1:])
    plain = Part("weight", weight.shape, FLOATS, ArraySpec((outputs, inputs), dtype))
    if weight.default is not None:
        return {"values": replace(plain, may_be_single=True, default=weight.default, fault_in=cache_scale_fault)}
    if encoding.format is Format.PLAIN:
        return {"values": plain}
    if encoding.format.is_fp8:
        return _fp8(encoding.format, outputs, inputs, method=method)
    if encoding.format.group:
        return _fp4(encoding.format, outputs, inputs, method=method)
    return _integers(encoding, outputs, inputs)


def _as_stored(suffix: str, shape: tuple[int, ...], dtypes: tuple[str, ...], dtype: str, **options: Any) -> Part:
    return Part(suffix, shape, dtypes, ArraySpec(shape, dtype), **options)


def _tensor_scale(suffix: str, outputs: int) -> Part:
    """It is read into an element for each output, so that it follows them wherever they go."""
    return Part(suffix, (), FLOATS, ArraySpec((outputs, 1), "float32"))


def _fp8(format: Format, outputs: int, inputs: int, *, method: str | None) -> dict[str, Part]:
    if format is Format.FP8_BLOCKS:
        blocks = math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK)
        # Despite the name, these multiply.
        scales = _as_stored("weight_scale_inv" if method == "fp8" else "weight_scale", blocks, FLOATS, "float32")
    elif format is Format.FP8_CHANNEL:
        scales = _as_stored("weight_scale", (outputs, 1), FLOATS, "float32")
    else:
        scales = _tensor_scale("weight_scale", outputs)
    return {"values": _as_stored("weight", (outputs, inputs), FP8, "float8_e4m3fn"), "scales": scales}


def _fp4(format: Format, outputs: int, inputs: int, *, method: str | None) -> dict[str, Part]:
    """In a byte of values the earlier input is low."""
    is_packed = method == "compressed-tensors"
    groups = outputs, inputs // format.group
    words = ArraySpec((outputs, inputs // VALUES_PER_WORD), "uint32")
    values = Part("weight_packed" if is_packed else "weight", (outputs, inputs // 2), BYTES, words)
    if format is Format.MXFP4:
        return {"values": values, "groups": _as_stored("weight_scale", groups, BYTES, "float8_e8m0fnu")}
    role, suffix = ("divisors", "weight_global_scale") if is_packed else ("scales", "weight_scale_2")
    return {
        "values": values,
        "groups": _as_stored("weight_scale", groups, FP8, "float8_e4m3fn"),
        role: _tensor_scale(suffix, outputs),
    }


def _integers(encoding: Encoding, outputs: int, inputs: int) -> dict[str, Part]:
    group = encoding.group or inputs
    groups = math.ceil(inputs / group)
    input_words, output_words = (math.ceil(side / VALUES_PER_WORD) for side in (inputs, outputs))
    in_order = np.arange(inputs) // group
    order = _as_stored(
        "weight_g_idx" if encoding.format is Format.INT4 else "g_idx",
        (inputs,),
        ("I32", "I64"),
        "int32",
        default=in_order,
        fault_in=partial(order_fault, in_order=in_order),
    )
    fault_in = partial(zero_point_fault, encoding=encoding)
    if encoding.format is Format.INT4:
        middle = EIGHTS if encoding.symmetric else None
        return {
            "values": _as_stored("weight_packed", (outputs, input_words), WORDS, "uint32"),
            "zeros": _as_stored(
                "weight_zero_point", (output_words, groups), WORDS, "uint32", default=middle, fault_in=fault_in
            ),
            "scales": _as_stored("weight_scale", (outputs, groups), FLOATS, "float32"),
            "order": order,
        }
    shape = (inputs, output_words) if encoding.format is Format.AWQ else (input_words, outputs)
    return {
        "values": _as_stored("qweight", shape, WORDS, "uint32"),
        "zeros": _as_stored("qzeros", (groups, output_words), WORDS, "uint32", fault_in=fault_in),
        "scales": _as_stored("scales", (groups, outputs), FLOATS, "float32"),
        "order": order,
    }


def _long_sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
