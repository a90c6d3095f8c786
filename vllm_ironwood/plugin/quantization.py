"""The quantisation methods, as vLLM sees them. Its own classes would refuse `--dtype float32`, which we can serve."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import (
    ModelOptFp8Config,
    ModelOptMixedPrecisionConfig,
    ModelOptNvFp4Config,
)
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig


class _OurTypes:
    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]


class BlockFp8(_OurTypes, Fp8Config):
    """Qwen's own."""


class ModelOptFp8(_OurTypes, ModelOptFp8Config):
    """With a scale for each tensor."""


class ModelOptFp4(_OurTypes, ModelOptNvFp4Config):
    """NVFP4."""


class ModelOptMixed(_OurTypes, ModelOptMixedPrecisionConfig):
    """Either of those, module by module."""


class CompressedTensors(_OurTypes, CompressedTensorsConfig):
    """NVFP4 or MXFP4."""


class Quark(_OurTypes, QuarkConfig):
    """MXFP4."""


METHODS: dict[str, Any] = {
    "fp8": BlockFp8,
    "modelopt": ModelOptFp8,
    "modelopt_fp4": ModelOptFp4,
    "modelopt_mixed": ModelOptMixed,
    "compressed-tensors": CompressedTensors,
    "quark": Quark,
}


def register_methods() -> None:
    for name, method in METHODS.items():
        register_quantization_config(name)(method)
