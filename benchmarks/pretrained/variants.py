"""The ways of serving that are measured. One more line here adds a row to the table."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from vllm_ironwood.specs.codecs import CODECS
from vllm_ironwood.specs.deployment import Precision

type Weights = Literal["bf16", "fp8"]


@dataclass(frozen=True)
class Variant:
    weights: Weights
    flags: dict[str, Any] = field(default_factory=dict)  # of `vllm.LLM`


def _fp8_weights(precision: str, **flags: Any) -> Variant:
    return Variant("fp8", {"additional_config": {"precision": precision}, **flags})


BASELINE = "float32"  # every variant is compared with it
FLOAT32_OF: dict[Weights, str] = {"bf16": BASELINE, "fp8": "fp8_weights_float32"}  # and with its own weights' one
CUDA = "cuda_emulation"  # the one variant that is not served by the engine: see cuda.py

VARIANTS = {
    **{name: Variant(weights, {"dtype": "float32"}) for weights, name in FLOAT32_OF.items()},
    "bfloat16": Variant("bf16"),
    **{precision: _fp8_weights(precision) for precision in get_args(Precision)},
    CUDA: Variant("fp8"),
    "fast_fp8_pages": _fp8_weights("fast", kv_cache_dtype="fp8"),
    "fp8_pages": Variant("bf16", {"kv_cache_dtype": "fp8"}),
    **{codec: Variant("bf16", {"kv_cache_dtype": codec}) for codec in CODECS},
}
