"""vLLM's preprocessor, which first counts the tokens of a request's images. vLLM itself bounds only its videos."""

from collections.abc import Mapping
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor, Qwen3VLProcessingInfo
from vllm.multimodal.parse import ImageProcessorItems, MultiModalDataItems

from vllm_ironwood.costs.sizing import TPU_ENCODER_CACHE_TOKENS
from vllm_ironwood.plugin.config.processor_settings import faults_in_patches
from vllm_ironwood.plugin.internals.checks import require
from vllm_ironwood.specs import read_vision

require(Qwen3VLMultiModalProcessor, "_apply_hf_processor_main")
require(Qwen3VLProcessingInfo, "_merge_and_resolve_mm_processor_kwargs", "_get_vision_info")


class BoundedProcessor(Qwen3VLMultiModalProcessor):
    """A request's own settings can make an image of any size, or 999 large ones out of a few bytes."""

    def _apply_hf_processor_main(self, mm_items: MultiModalDataItems, hf_kwargs: Mapping[str, object]) -> Any:
        settings = self.info._merge_and_resolve_mm_processor_kwargs(hf_kwargs)
        if hf_kwargs:  # the server's own were checked at start-up
            self._check_patches(settings)
        if isinstance(images := mm_items.get("image"), ImageProcessorItems):
            self._check_images(images, hf_kwargs, do_resize=settings.get("images_kwargs", {}).get("do_resize"))
        return super()._apply_hf_processor_main(mm_items, hf_kwargs)

    def _check_patches(self, settings: Mapping[str, Any]) -> None:
        tower = read_vision(self.info.get_hf_config().vision_config.to_dict())
        for scope in ("images_kwargs", "videos_kwargs"):
            for fault in faults_in_patches(settings.get(scope, {}), tower):
                raise VLLMValidationError(fault, parameter="mm_processor_kwargs")

    def _check_images(self, images: ImageProcessorItems, hf_kwargs: Mapping[str, object], *, do_resize: Any) -> None:
        processor = self.info.get_image_processor()
        counts = []
        for width, height in map(images.get_image_size, range(len(images))):
            _, tokens = self.info._get_vision_info(
                image_width=width,
                image_height=height,
                do_resize=processor.do_resize if do_resize is None else do_resize,
                image_processor=processor,
                mm_kwargs=hf_kwargs,
            )
            counts.append(tokens)
        if max(counts, default=0) > TPU_ENCODER_CACHE_TOKENS:
            raise VLLMValidationError(
                f"An image takes {max(counts):,} tokens, and the most is {TPU_ENCODER_CACHE_TOKENS:,}; "
                "send a smaller one, or lower min_pixels and max_pixels in mm_processor_kwargs."
            )
        context = self.info.ctx.model_config.max_model_len
        if len(counts) > 1 and sum(counts) > context:  # vLLM warms up on one image, however short the context is
            raise VLLMValidationError(
                f"These images take {sum(counts):,} tokens, and the context length is {context:,}; send fewer."
            )
