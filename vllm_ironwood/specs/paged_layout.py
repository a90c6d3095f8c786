"""The arrays that hold one device's attention pages."""

from dataclasses import dataclass

from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.codecs import CODECS, Codec
from vllm_ironwood.specs.model import ModelSpec

DEFAULT_PAGE_TOKENS = 256


@dataclass(frozen=True)
class PagedLayout:
    layers: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    dtype: str  # a type of float, or the name of a codec

    @classmethod
    def of(
        cls, model: ModelSpec, *, dtype: str, page_tokens: int = DEFAULT_PAGE_TOKENS, with_draft: bool = False
    ) -> "PagedLayout":
        """The draft head's layer is the last."""
        attention = model.attention
        return cls(model.attention_layers + with_draft, attention.kv_heads, attention.head_dim, page_tokens, dtype)

    @property
    def codec(self) -> Codec | None:
        return CODECS.get(self.dtype)

    def arrays(self, pages: int) -> dict[str, ArraySpec]:
        """The fields of `PagedCache` for a pool of `pages`."""
        # A page's keys lie next to its values, so that one DMA fetches both for every head.
        pool = self.layers, pages
        if not self.codec:
            return {"pages": ArraySpec((*pool, 2, self.kv_heads, self.page_tokens, self.head_dim), self.dtype)}
        # With tokens as columns, any number of bits makes whole tiles.
        return {
            "pages": ArraySpec((*pool, self.codec.bits, self.kv_heads, self.head_dim // 8, self.page_tokens), "uint8"),
            "scales": ArraySpec((*pool, len(self.codec.stages), self.kv_heads, 1, self.page_tokens), "float32"),
        }

    @property
    def page_bytes(self) -> int:
        """One page in every layer."""
        return sum(spec.nbytes for spec in self.arrays(1).values())
