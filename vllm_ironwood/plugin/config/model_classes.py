"""The classes that vLLM's model registry gives for the architectures that we serve."""

from vllm.model_executor.models import qwen3_5, qwen3_next
from vllm.model_executor.models.qwen3_vl import Qwen3VLDummyInputsBuilder
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_ironwood.plugin.internals.processor import BoundedProcessor


class OnIronwood:
    """vLLM reads the model's abilities from a class.

    The torch base is never built. It tells vLLM that the model is a hybrid, and which processor its images take.
    """

    supports_pp = False


class IronwoodText(OnIronwood, qwen3_5.Qwen3_5ForCausalLM):
    pass


@MULTIMODAL_REGISTRY.register_processor(
    BoundedProcessor, info=qwen3_5.Qwen3_5ProcessingInfo, dummy_inputs=Qwen3VLDummyInputsBuilder
)
class IronwoodDense(OnIronwood, qwen3_5.Qwen3_5ForConditionalGeneration):
    pass


@MULTIMODAL_REGISTRY.register_processor(
    BoundedProcessor, info=qwen3_5.Qwen3_5MoeProcessingInfo, dummy_inputs=Qwen3VLDummyInputsBuilder
)
class IronwoodMoe(OnIronwood, qwen3_5.Qwen3_5MoeForConditionalGeneration):
    pass


class IronwoodNext(OnIronwood, qwen3_next.Qwen3NextForCausalLM):
    pass
