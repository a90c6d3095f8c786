"""A request's images, videos and sampling parameters, as vLLM has them, turned into the runner's."""

import random
from typing import Any

import ml_dtypes
import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from vllm_ironwood.plugin.server.request_support import NO_ROUTING
from vllm_ironwood.runner.plan import MultimodalItem, Sampling
from vllm_ironwood.specs import Deployment

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


def mm_item_of(feature: MultiModalFeatureSpec) -> MultimodalItem:
    span = feature.mm_position
    pixels = _field(feature, PIXELS[feature.modality])
    indices = np.arange(span.length) if span.is_embed is None else np.flatnonzero(span.is_embed.numpy())
    if pixels is not None and pixels.dtype == torch.bfloat16:
        pixels = pixels.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    grid = tuple(_field(feature, f"{feature.modality}_grid_thw").tolist())
    pixels = None if pixels is None else np.asarray(pixels)
    return MultimodalItem(feature.identifier, grid, span.offset + indices, pixels)


def fault_in_mm_items(request: Request, deployment: Deployment) -> RequestError | None:
    """A request's own processor settings can ask for anything."""
    for feature in request.mm_features:
        if fault := _fault(feature, deployment):
            return RequestError("validation_error", fault)
    return None


def _fault(feature: MultiModalFeatureSpec, deployment: Deployment) -> str | None:
    kind = feature.modality
    if _field(feature, PIXELS.get(kind)) is None or _field(feature, f"{kind}_grid_thw") is None:
        return f"A {kind} came without its pixels; send it whole."
    assert deployment.model.vision
    mm_item = mm_item_of(feature)
    subject = f"The {kind} at token {feature.mm_position.offset}"
    frames, rows, columns = mm_item.grid
    tokens = len(mm_item.indices)
    if tokens > deployment.encoder_cache_tokens:
        return (
            f"{subject} takes {tokens:,} tokens, and the most is {deployment.encoder_cache_tokens:,}; "
            "send a smaller one, or lower max_pixels in the server's --mm-processor-kwargs."
        )
    if (
        mm_item.pixels.shape != (tokens * deployment.model.vision.token_patches, deployment.model.vision.patch_values)
        or frames * (rows // deployment.model.vision.merge) * (columns // deployment.model.vision.merge) != tokens
        or frames * rows * columns != len(mm_item.pixels)
        or not tokens
    ):
        return f"{subject} is not cut into this model's patches; leave their sizes out of mm_processor_kwargs."
    return None


def _field(feature: MultiModalFeatureSpec, name: str | None) -> Any:
    return feature.data[name].data if feature.data and name in feature.data else None


def fault_in_sampling(params: SamplingParams, config: VllmConfig) -> RequestError | None:
    """What a request may ask only of a server with certain flags."""
    grammars = config.structured_outputs_config
    fault = None
    if params.routed_experts_prompt_start and not config.aux_output_config.enabled:
        fault = NO_ROUTING
    has_both = params.thinking_token_budget is not None and params.structured_outputs
    if has_both and (grammars.enable_in_reasoning or not grammars.reasoning_parser):
        fault = (
            "This server applies a grammar to the thinking too, which thinking_token_budget would break; remove one, "
            "or start the server with --reasoning-parser and without enable_in_reasoning."
        )
    return RequestError("validation_error", fault) if fault else None


def sampling_of(params: SamplingParams, seeds: random.Random) -> Sampling:
    """A request without a seed gets one from `seeds`."""
    return Sampling(
        seed=seeds.getrandbits(64) if params.seed is None else params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        logit_bias=params.logit_bias or {},
        allowed_token_ids=params.allowed_token_ids or (),
        bad_words=params.bad_words_token_ids or (),
        min_tokens=params.min_tokens,
        stop_token_ids=params.all_stop_token_ids,
        has_grammar=params.structured_outputs is not None,
        thinking_budget=params.thinking_token_budget,
        wants_logprobs=params.num_logprobs is not None,
        logprob_token_ids=params.logprob_token_ids or (),
        prompt_logprobs=params.prompt_logprobs,
        prompt_logprob_token_ids=params.prompt_logprob_token_ids,
        prompt_logprobs_start=params.prompt_logprob_start or 0,
        routed_experts_start=params.routed_experts_prompt_start,
    )
