"""Refuses settings that let the preprocessor make an image or a video that we cannot encode.

vLLM warms up on the largest that they allow, which takes 13 GB at the size that Qwen suggests for long videos.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from transformers.models.auto.image_processing_auto import get_image_processor_config
from transformers.models.auto.video_processing_auto import get_video_processor_config
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.utils import maybe_model_redirect

from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS
from vllm_ironwood.plugin.config.hf_config import hub_options, max_mm_items
from vllm_ironwood.plugin.config.refusals import Refusals
from vllm_ironwood.specs import VisionSpec

SAVED = {"image": get_image_processor_config, "video": get_video_processor_config}
PIXEL_KEYS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # despite their names, all count pixels


def refuse_oversized_settings(args: EngineArgs, tower: VisionSpec, refusals: Refusals) -> None:
    """The limit is a TPU's. A CPU's is lower, and the published settings must start there too."""
    given = args.mm_processor_kwargs or {}
    for kind, read_saved in SAVED.items():
        if max_mm_items(args, kind) == 0:
            continue
        saved = read_saved(maybe_model_redirect(args.model), **hub_options(args))
        settings = _merge(saved) | _merge(given, given.get(f"{kind}s_kwargs") or {})
        refusals.add(*faults_in_patches(settings, tower), *_faults_in_pixels(kind, settings, tower))


def faults_in_patches(settings: Mapping[str, Any], tower: VisionSpec) -> Iterator[str]:
    _, frames, side, _ = tower.patch_shape
    sizes = {"patch_size": side, "merge_size": tower.merge, "temporal_patch_size": frames}
    for key, size in sizes.items():
        if settings.get(key) not in (None, size):
            yield f"With {key} {settings[key]!r} a frame is not cut into this model's patches; it must be {size}."


def _faults_in_pixels(kind: str, settings: Mapping[str, Any], tower: VisionSpec) -> Iterator[str]:
    _, frames, height, width = tower.patch_shape
    token_pixels = tower.token_patches * height * width * (frames if kind == "video" else 1)
    max_pixels = TPU_ENCODER_CACHE_TOKENS * token_pixels
    for edge, alias in PIXEL_KEYS.items():
        pixels = settings.get(alias, 0)
        if type(pixels) not in (int, float) or not 0 <= pixels < math.inf:
            yield f"The preprocessor's {edge}, or {alias}, cannot be {pixels!r}; give a number of pixels."
        elif pixels // token_pixels > TPU_ENCODER_CACHE_TOKENS:
            remedy = json.dumps({f"{kind}s_kwargs": {"size": {edge: max_pixels}}})
            yield (
                f"The preprocessor's {edge}, or {alias}, of {pixels:,} allows {kind}s of {pixels // token_pixels:,} "
                f"tokens, and vllm-ironwood encodes at most {TPU_ENCODER_CACHE_TOKENS:,}; "
                f"pass --mm-processor-kwargs '{remedy}', or less."
            )


def _merge(*layers: Any) -> dict[str, Any]:
    """With `size` as min_pixels and max_pixels. Later layers win, but as in vLLM those two outrank any `size`."""
    from_sizes = []
    for layer in layers:
        if not isinstance(layer, Mapping) or not isinstance(size := layer.get("size") or {}, Mapping):
            raise ValueError(f"In the preprocessor's settings {layer!r}, size and each *_kwargs must be JSON objects.")
        from_sizes.append({alias: size.get(edge) for edge, alias in PIXEL_KEYS.items()})
    return {key: value for layer in (*from_sizes, *layers) for key, value in layer.items() if value is not None}
