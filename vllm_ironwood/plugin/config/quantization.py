"""The quantisation methods, as vLLM sees them. Its own classes would hold a checkpoint to the limits of GPU kernels."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_ironwood.specs.quantization_config import DIALECTS, OTHER_NAMES


class LoadedByUs(QuantizationConfig):
    """It reads nothing, and quantises no torch layer: `specs/quantization_config.py` reads the config."""

    def get_name(self) -> str:
        return "ironwood"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LoadedByUs":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None


def register_methods() -> None:
    for name in (*DIALECTS, *OTHER_NAMES):
        register_quantization_config(name)(LoadedByUs)
