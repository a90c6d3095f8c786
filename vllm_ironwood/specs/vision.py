"""The vision tower's dimensions, read from `vision_config`."""

import math
from dataclasses import dataclass
from typing import Any

from vllm_ironwood.specs.config_values import Section
from vllm_ironwood.specs.tiles import LANES


@dataclass(frozen=True)
class VisionSpec:
    layers: int
    hidden: int
    heads: int
    mlp_width: int
    patch_shape: tuple[int, int, int, int]  # channels, frames, and pixels down and across
    merge: int  # the side of the square of patches that make one token
    table_side: int  # of the learnt grid of position embeddings
    rope_theta: float

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def patch_values(self) -> int:
        return math.prod(self.patch_shape)

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @classmethod
    def from_config(cls, vision: dict[str, Any]) -> "VisionSpec":
        """Raise ValueError for anything that the tower's code would compute wrongly."""
        tower = Section(vision, "vision_config")
        rope = tower.section("rope_parameters")
        side = tower.count("patch_size")
        spec = cls(
            layers=tower.count("depth"),
            hidden=tower.count("hidden_size"),
            heads=tower.count("num_heads"),
            mlp_width=tower.count("intermediate_size"),
            patch_shape=(tower.count("in_channels"), tower.count("temporal_patch_size"), side, side),
            merge=tower.count("spatial_merge_size"),
            table_side=math.isqrt(tower.count("num_position_embeddings")),
            rope_theta=rope.number("rope_theta", tower.number("rope_theta", 10000.0)),  # Qwen's towers state none
        )
        activation = tower.string("hidden_act")
        rope_type = rope.string("rope_type", rope.string("type", "default"))
        faults = {
            f"the activation {activation!r}": activation != "gelu_pytorch_tanh",
            f"the rope_type {rope_type!r} in its rope_parameters": rope_type not in ("default", "axial"),
            "rope_scaling in place of rope_parameters": vision.get("rope_scaling"),
            "deepstack_visual_indexes": vision.get("deepstack_visual_indexes"),
            f"heads of {spec.head_dim}": spec.head_dim % 4,
            f"a spatial_merge_size of {spec.merge}": LANES % spec.token_patches,
        }
        for name, is_fault in faults.items():
            if is_fault:
                raise ValueError(f"Cannot serve a vision tower with {name}; pass --language-model-only.")
        return spec
