"""Which of a model's matrices are in which format. A module is named as in a checkpoint, without its layer's path."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.quantization_config import FormatOf, read_config

HEAD = "lm_head"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
DELTA_NET = ("in_proj_qkv", "in_proj_z", "out_proj")
DELTA_NET_GATES = ("in_proj_b", "in_proj_a")
MLP = ("gate_proj", "up_proj", "down_proj")  # a dense model's, or the shared expert's
EXPERTS = tuple(f"experts.{name}" for name in MLP)
ROOTS = ("model.language_model.", "model.")  # checkpoints spell the text model's path either way


@dataclass(frozen=True)
class Quantization:
    """A module's layers are one stack, in one format. If they differ in the checkpoint, they are decoded on loading."""

    method: str | None = None
    kept: dict[str, Format] = field(default_factory=dict, hash=False)  # the modules that stay quantised
    decoded: dict[str, dict[int, Format]] = field(default_factory=dict, hash=False)  # the others' formats, by layer
    draft: "Quantization | None" = None

    def held(self, module: str) -> Format:
        return self.kept.get(module, Format.PLAIN)

    def stored(self, module: str, layer: int) -> Format:
        return self.decoded[module][layer] if module in self.decoded else self.held(module)

    @property
    def scales_head(self) -> bool:
        """Whether the head's tensor has one scale for all of it."""
        return self.held(HEAD) in (Format.NVFP4, Format.FP8_TENSOR)

    @classmethod
    def from_config(
        cls, config: dict[str, Any] | None, *, layer_types: Sequence[str], has_experts: bool, has_head: bool
    ) -> "Quantization":
        """`config` is config.json's `quantization_config`. Raise ValueError for a format that we cannot load."""
        if not config:
            return cls()
        method, format_of = read_config(config)
        kept, decoded = _stacks(format_of, ROOTS, layer_types, has_experts=has_experts)
        if has_head and (head := format_of([HEAD])) is not Format.PLAIN:
            kept[HEAD] = head
        draft = cls(method, *_stacks(format_of, ("mtp.",), ["full_attention"], has_experts=has_experts))
        return cls(method, kept, decoded, draft)


def _stacks(
    format_of: FormatOf, roots: Sequence[str], layer_types: Sequence[str], *, has_experts: bool
) -> tuple[dict[str, Format], dict[str, dict[int, Format]]]:
    stored: dict[str, dict[int, Format]] = {}
    for layer, kind in enumerate(layer_types):
        for module, path in _paths(has_attention=kind == "full_attention", has_experts=has_experts).items():
            stored.setdefault(module, {})[layer] = format_of([f"{root}layers.{layer}.{path}" for root in roots])
    if stored.get("in_proj_b") != stored.get("in_proj_a"):
        raise ValueError("Cannot load in_proj_a and in_proj_b in different formats; quantise both alike, or neither.")

    kept, decoded = {}, {}
    for module, layers in stored.items():
        # One kernel takes all three of the experts' matrices, and the gates are too narrow for any.
        formats = {one for other in (EXPERTS if module in EXPERTS else [module]) for one in stored[other].values()}
        if formats == {Format.PLAIN}:
            continue
        if len(formats) == 1 and module not in DELTA_NET_GATES:
            (kept[module],) = formats
        else:
            decoded[module] = layers
    return kept, decoded


def _paths(*, has_attention: bool, has_experts: bool) -> dict[str, str]:
    """Of the modules in a layer that may be quantised. The first expert stands for all."""
    mixer, modules = ("self_attn", ATTENTION) if has_attention else ("linear_attn", DELTA_NET + DELTA_NET_GATES)
    paths = {module: f"{mixer}.{module}" for module in modules}
    if not has_experts:
        return paths | {module: f"mlp.{module}" for module in MLP}
    paths |= {module: f"mlp.shared_expert.{module}" for module in MLP}
    return paths | {f"experts.{module}": f"mlp.experts.0.{module}" for module in MLP}
