"""How new tokens join a window of a page, for each way that a page can store them. See `append.py`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.kernels.attention import turboquant
from vllm_ironwood.kernels.attention.cache import KEYS, VALUES, PagedCache, encode
from vllm_ironwood.kernels.attention.spans import Ref
from vllm_ironwood.specs import LANES

FLOAT_WINDOW = 32  # one vector register of FP8


class FloatWindows(NamedTuple):
    """For pages of floats, whose tokens are rows."""

    fresh_vmem: Ref  # f32[KEYS or VALUES, kv_heads, head_dim / LANES, tile and a window on each side, LANES]

    @staticmethod
    def sizes() -> tuple[int, int]:
        """The tokens in a window, and the most in a tile."""
        return FLOAT_WINDOW, 512

    @classmethod
    def shapes(cls, cache: PagedCache, tile_tokens: int) -> "FloatWindows":
        shape = (2, cache.kv_heads, cache.head_dim // LANES, tile_tokens + 2 * FLOAT_WINDOW, LANES)
        return cls(pltpu.VMEM(shape, jnp.float32))

    def prepare(self, k_vmem: Ref, v_vmem: Ref, _: None) -> None:
        """Only a 32-bit array that is one register wide can be read from any row."""
        _, kv_heads, parts, _, _ = self.fresh_vmem.shape
        for kind, tile_vmem in ((KEYS, k_vmem), (VALUES, v_vmem)):
            columns = jnp.stack(jnp.split(tile_vmem[...].astype(jnp.float32), kv_heads * parts, axis=1))
            tile = pl.ds(FLOAT_WINDOW, tile_vmem.shape[0])
            self.fresh_vmem[kind, :, :, tile] = columns.reshape(kv_heads, parts, -1, LANES)

    def merge(self, window: list[Array], *, token: Array, offset: Array, length: Array) -> list[Array]:
        """The window's arrays, with `length` of the tile's tokens, from `token` on, put at `offset`."""
        parts = self.fresh_vmem[:, :, :, pl.ds(FLOAT_WINDOW + token - offset, FLOAT_WINDOW)]
        fresh = jnp.concatenate([parts[:, :, part] for part in range(parts.shape[2])], axis=-1)
        return [_splice(encode(fresh, old.dtype), old, axis=2, offset=offset, length=length) for old in window]


class CodeWindows(NamedTuple):
    """For TurboQuant pages, whose tokens are columns. A tile is one register wide, as a window is."""

    fresh_vmem: PagedCache  # the tile, encoded

    @staticmethod
    def sizes() -> tuple[int, int]:
        return LANES, LANES

    @classmethod
    def shapes(cls, cache: PagedCache, _: int) -> "CodeWindows":
        return cls(cache.buffers(tokens=LANES))

    def prepare(self, k_vmem: Ref, v_vmem: Ref, rotations_vmem: Ref) -> None:
        head_dim = rotations_vmem.shape[-1]
        assert self.fresh_vmem.codec
        for head in range(k_vmem.shape[1] // head_dim):
            k, v = (_whole_register(tile_vmem[:, pl.ds(head * head_dim, head_dim)]) for tile_vmem in (k_vmem, v_vmem))
            encoded = turboquant.encode(self.fresh_vmem.codec, rotations_vmem, k=k, v=v)
            self.fresh_vmem.pages[:, head], self.fresh_vmem.scales[:, head] = encoded

    def merge(self, window: list[Array], *, token: Array, offset: Array, length: Array) -> list[Array]:
        def merge_words(fresh_vmem: Ref, old: Array) -> Array:
            moved = pltpu.roll(pltpu.bitcast(fresh_vmem[...], jnp.int32), (offset - token) & (LANES - 1), axis=3)
            words = _splice(moved, pltpu.bitcast(old, jnp.int32), axis=3, offset=offset, length=length)
            return pltpu.bitcast(words, old.dtype)

        return list(map(merge_words, self.fresh_vmem.arrays, window))


def _splice(fresh: Array, old: Array, *, axis: int, offset: Array, length: Array) -> Array:
    index = lax.broadcasted_iota(jnp.int32, fresh.shape, axis) - offset
    return jnp.where((index >= 0) & (index < length), fresh, old)


def _whole_register(tile: Array) -> Array:
    missing = LANES - len(tile)
    return jnp.concatenate([tile, jnp.zeros((missing, tile.shape[1]), tile.dtype)]) if missing else tile
