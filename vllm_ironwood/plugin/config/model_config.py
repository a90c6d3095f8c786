"""The model as its config describes it, once vLLM has read that and applied the overrides."""

from vllm.config import VllmConfig

from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.model import ModelSpec


def model_spec(config: VllmConfig) -> ModelSpec:
    """Raise ValueError for a model that we cannot serve as the flags ask."""
    flags = config.model_config
    model = read_model(flags.hf_config.to_dict(), with_vision=flags.supports_multimodal_inputs)
    check_length(flags.max_model_len, model)
    if model.vision and not config.scheduler_config.enable_chunked_prefill:
        raise ValueError(
            "Images and videos need chunked prefill; remove --no-enable-chunked-prefill, or pass --language-model-only."
        )
    return model


def check_length(max_model_len: int, model: ModelSpec) -> None:
    if max_model_len > model.max_positions:
        raise ValueError(f"The model has {model.max_positions:,} positions; lower --max-model-len to at most that.")
