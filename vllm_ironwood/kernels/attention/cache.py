"""The pool of pages, and how a page of floats stores a key or a value. `turboquant.py` has the other kind."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from vllm_ironwood.kernels.attention import turboquant
from vllm_ironwood.kernels.matrix import FP8, FP8_MAX
from vllm_ironwood.specs import CODECS, Codec, PagedLayout

KEYS, VALUES = range(2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    """The arrays of a `PagedLayout`. Free pages, and a page's tokens past its sequence's end, may hold anything.

    Inside a kernel they are references, and other axes may take the place of the first two.
    """

    # [layers, pages, KEYS or VALUES, kv_heads, page_tokens, head_dim], or
    # with a codec u8[layers, pages, bits, kv_heads, head_dim / 8, page_tokens]
    pages: Any
    scales: Any = None  # with a codec, f32[layers, pages, stages, kv_heads, 1, page_tokens]
    codec: Codec | None = field(default=None, metadata={"static": True})

    @classmethod
    def zeros(cls, layout: PagedLayout, *, pages: int) -> "PagedCache":
        """One device's pool."""
        if layout.dtype not in (known := ("bfloat16", "float32", "float8_e4m3fn", *CODECS)):
            raise ValueError(f"`layout.dtype` is {layout.dtype!r}; use one of {', '.join(known)}.")
        arrays = {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in layout.arrays(pages).items()}
        return cls(**arrays, codec=layout.codec)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return (self.pages, self.scales) if self.codec else (self.pages,)

    @property
    def token_axis(self) -> int:
        return -1 if self.codec else -2

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[-3]

    @property
    def page_tokens(self) -> int:
        return self.pages.shape[self.token_axis]

    @property
    def head_dim(self) -> int:
        return 8 * self.pages.shape[-2] if self.codec else self.pages.shape[-1]

    @property
    def layout(self) -> PagedLayout:
        dtype = next((name for name, codec in CODECS.items() if codec == self.codec), self.pages.dtype.name)
        return PagedLayout(len(self.pages), self.kv_heads, self.head_dim, self.page_tokens, dtype)

    def rotations(self, dtype: DTypeLike) -> Any:
        """The codec's rotations, or None."""
        return jnp.asarray(turboquant.rotations(self.head_dim), dtype) if self.codec else None

    def buffers(self, *count: int, tokens: int) -> "PagedCache":
        """Room in VMEM for `count` pieces that are shaped like a page of `tokens`."""

        def buffer(array: Array) -> Any:
            shape = [*count, *array.shape[-4:]]
            shape[self.token_axis] = tokens
            return pltpu.VMEM(tuple(shape), array.dtype)

        return jax.tree.map(buffer, self)

    def at(self, *index: Any, tokens: Any = slice(None)) -> "PagedCache":
        """References to some tokens of the page or buffer at `index`."""
        whole = [slice(None)] * (4 + self.token_axis)
        return PagedCache(*(ref.at[*index, *whole, tokens] for ref in self.arrays), codec=self.codec)  # type: ignore[misc]


def encode(vectors: Array, page_dtype: DTypeLike) -> Array:
    """Keys or values, [..., head_dim], as a page stores them."""
    if page_dtype == FP8:
        # This FP8 type has no infinity: a value past its range would become NaN.
        vectors = jnp.clip(vectors, -FP8_MAX, FP8_MAX)
    return vectors.astype(page_dtype)


def decode(stored: Array, dtype: DTypeLike) -> Array:
    """The keys or values, [..., head_dim], that part of a page stands for, ready to multiply activations of `dtype`."""
    if stored.dtype == FP8 and dtype == jnp.bfloat16:
        return stored  # the matrix unit takes this pair as it is, and loads FP8 twice as fast
    return stored.astype(dtype)
