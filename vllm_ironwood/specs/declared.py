"""The formats that a config declares for a model's matrices."""

from dataclasses import replace
from typing import Any

from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.quantization import Quantization


def with_declared_formats(model: ModelSpec, config: dict[str, Any] | None) -> ModelSpec:
    """`config` is config.json's `quantization_config`. Raise ValueError for a format that we cannot load."""
    kinds = ["full_attention" if model.has_attention(layer) else "linear_attention" for layer in range(model.layers)]
    formats = Quantization.from_config(
        config, layer_types=kinds, has_experts=bool(model.experts), has_head=not model.tied_embeddings
    )
    return replace(model, quantization=formats)
