"""One layer's vision attention on one of eight devices, with the XLA operations that lay out its operands.

The floor is the matrix work with each head padded to the matrix unit's width.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array, ShapeDtypeStruct

from benchmarks.schedule import Case
from vllm_ironwood.costs.attention import MATRIX_SIDE
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.kernels.vision_attention.pallas import vision_attention
from vllm_ironwood.specs.chip import TPU7X

DEVICES = 8
HEADS = 16
HEAD_DIM = 72


def cases() -> list[Case]:
    return [
        _case("vision_attention", "one image of 16,384 patches", [16384]),
        _case("vision_attention_largest", "one image of 65,536 patches", [65536]),
        _case("vision_attention_packed", "four images of 1,200 to 7,500 patches", [4800, 1200, 7500, 2884]),
    ]


def _case(name: str, work: str, frames: Sequence[int]) -> Case:
    """The third device's queries."""
    keys = sum(frames)
    ends = np.repeat(np.cumsum(frames), frames).astype(np.int32)
    starts, ends = (np.split(edge, DEVICES)[2] for edge in (ends - np.repeat(frames, frames).astype(np.int32), ends))
    q, k = (ShapeDtypeStruct((patches, HEADS * HEAD_DIM), "bfloat16") for patches in (keys // DEVICES, keys))
    pairs = HEADS * int((ends - starts).sum())
    return Case(
        name=name,
        work=work,
        function=_layer,
        arguments=(q, k, k, starts, ends),
        hbm_bytes=2 * 2 * (q.size + k.size),
        bf16_flops=4 * pairs * HEAD_DIM,
        floor_seconds=4 * pairs * MATRIX_SIDE / TPU7X.bf16_flops_per_second,
    )


def _layer(q: Array, k: Array, v: Array, starts: Array, ends: Array) -> Array:
    q, k, v = (flat.reshape(-1, HEADS, HEAD_DIM) for flat in (q, k, v))
    return vision_attention(q, k=k, v=v, starts=starts, ends=ends, target=Target()).reshape(len(q), -1)
