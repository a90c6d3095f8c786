"""The models that we serve. `model_type` tells them apart, since trainers often leave a stale `architectures`."""

import re
from dataclasses import dataclass

from vllm_ironwood.specs.config_values import Section


@dataclass(frozen=True)
class Family:
    """The names are transformers'."""

    class_prefix: str
    text_type: str
    type_with_tower: str | None
    has_experts: bool
    fused_projections: bool = False

    def architecture(self, *, with_tower: bool) -> str:
        return self.class_prefix + ("ForConditionalGeneration" if with_tower else "ForCausalLM")


DENSE = Family("Qwen3_5", "qwen3_5_text", "qwen3_5", has_experts=False)
MOE = Family("Qwen3_5Moe", "qwen3_5_moe_text", "qwen3_5_moe", has_experts=True)
NEXT = Family("Qwen3Next", "qwen3_next", None, has_experts=True, fused_projections=True)
FAMILIES = {
    name: family for family in (DENSE, MOE, NEXT) for name in (family.text_type, family.type_with_tower) if name
}
# A class with any other head does not generate text. FSDP puts its own name before that of the class that it wraps.
GENERATIVE = re.compile(r"(FSDP)?Qwen3(_5|_5Moe|Next)(Text)?(Model|ForCausalLM|ForConditionalGeneration)")


def family_of(top: Section, text: Section) -> Family:
    """Raise ValueError for any other model."""
    for architecture in top.strings("architectures"):
        if not GENERATIVE.fullmatch(architecture):
            raise _refusal(architecture)
    model_type = top.string("model_type")
    text_type = text.string("model_type", model_type)
    for name in (model_type, text_type):
        if name not in FAMILIES:
            raise _refusal(f"the model_type {name!r}")
    return FAMILIES[text_type]


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"vllm-ironwood serves the Qwen3.5 family, and {what} is not in it. "
        "Use a Qwen3.5 or Qwen3-Next checkpoint that generates text, or another plugin."
    )
