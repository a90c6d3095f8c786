"""Our kernels in other forms, and as they would be if built another way. They show what a choice costs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

from jax import Array
from jax.experimental.pallas import tpu as pltpu

from benchmarks.cases import attention, experts
from benchmarks.schedule import Case
from vllm_ironwood.costs.experts import sparse_core_tiles, tensor_core_tiles
from vllm_ironwood.kernels import widen
from vllm_ironwood.kernels.attention import readers
from vllm_ironwood.kernels.experts import pallas
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.formats import Format

UNPERMUTES = {"tensor_core": tensor_core_tiles, "sparse_cores": sparse_core_tiles}


def cases() -> list[Case]:
    unpermutes = [_unpermute(precision, form) for precision in ("fast", "checkpoint") for form in UNPERMUTES]
    return [_attention_in_fp8(), *unpermutes, *_four_bits()]


def _attention_in_fp8() -> Case:
    """Queries and softmax weights are cast with no scale, so a kernel that gave right answers would be slower."""
    (case,) = (case for case in attention.cases() if case.name == "attention_prefill")
    exact = readers.multiply

    def rounded(left: Array, right: Array, **axes: Any) -> Array:
        return exact(left.astype(FP8), right, **axes)

    return replace(
        case,
        name="attention_prefill_fp8",
        work=f"{case.work}, FP8 matrix work",
        function=_with(case.function, readers, multiply=rounded),
        bf16_flops=0,
        fp8_flops=case.bf16_flops,
        floor_seconds=case.bf16_flops / TPU7X.fp8_flops_per_second,
    )


def _unpermute(precision: str, form: str) -> Case:
    name = f"moe_prefill_{precision}_{form}"
    work = f"8,192 tokens, precision {precision}"
    case = experts.expert_case(name, work, tokens=8192, fast=precision == "fast", pick=UNPERMUTES[form])
    return replace(case, function=_with(case.function, pallas, pick_tiles=UNPERMUTES[form]))


def _four_bits() -> list[Case]:
    """The exact form, the other format, a prefill, and a product that is rounded to the nearest FP8 value."""

    def case(name: str, *, format: Format = Format.NVFP4, tokens: int = 512, fast: bool = True) -> Case:
        return experts.expert_case(name, f"{tokens:,} tokens, {format}", tokens=tokens, format=format, fast=fast)

    def rounded(values: Array, steps: Array) -> Array:
        """It takes the steps' bytes for scales, which costs what real scales would."""
        return widen._scale(values, pltpu.bitcast(steps, FP8)).astype(FP8)

    nearest = case("moe_decode_fp4_nearest")
    return [
        case("moe_decode_fp4_checkpoint", fast=False),
        replace(nearest, function=_with(nearest.function, widen, _add_steps=rounded, _interleave=lambda x, group: x)),
        case("moe_decode_mxfp4", format=Format.MXFP4),
        case("moe_decode_mxfp4_checkpoint", format=Format.MXFP4, fast=False),
        case("moe_prefill_fp4", tokens=8192),
        case("moe_prefill_fp4_checkpoint", tokens=8192, fast=False),
    ]


def _with(function: Callable[..., Any], module: Any, **replacements: Any) -> Callable[..., Any]:
    return mock.patch.multiple(module, **replacements)(function)
