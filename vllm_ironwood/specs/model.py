"""A Qwen3.5 model's dimensions."""

import math
from dataclasses import dataclass, replace

from vllm_ironwood.specs.quantization import Quantization


@dataclass(frozen=True)
class Yarn:
    """Stretches the slow rotary frequencies over a longer context (arXiv 2309.00071). The names are config.json's."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float
    beta_fast: float = 32  # a frequency that turns more often than this in the original context is left as it is
    beta_slow: float = 1  # one that turns less often is divided by the whole factor
    truncate: bool = True


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    rope_sections: tuple[int, ...]  # how many frequencies follow time, height and width
    yarn: Yarn | None = None


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int
    renormalises: bool = True  # whether a token's routing weights add up to one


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


@dataclass(frozen=True)
class ModelSpec:
    """Layers come in blocks of `block_layers`: DeltaNet layers, then one of attention. Any left over are DeltaNet."""

    vocab: int
    hidden: int
    layers: int
    block_layers: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    quantization: Quantization
    attention: AttentionSpec
    delta_net: DeltaNetSpec
    mlp_width: int  # a dense model's MLP, or the shared expert
    experts: ExpertsSpec | None
    vision: VisionSpec | None = None  # also None if the tower is not to be served
    fused_projections: bool = False  # whether DeltaNet's are stored as Qwen3-Next's are: in two matrices, by key head

    @property
    def attention_layers(self) -> int:
        return self.layers // self.block_layers

    @property
    def delta_net_layers(self) -> int:
        return self.layers - self.attention_layers

    @property
    def draft_layer(self) -> "ModelSpec":
        """The draft head's one attention layer, as a model of its own."""
        return replace(self, layers=1, block_layers=1, quantization=self.quantization.of_draft)

    def has_attention(self, layer: int) -> bool:
        return (layer + 1) % self.block_layers == 0
