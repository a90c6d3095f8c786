"""The two matmuls of attention, over one KV head's part of a step of keys, for each way that a page can store them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from vllm_ironwood.costs.attention import MATRIX_SIDE
from vllm_ironwood.kernels.attention.cache import KEYS, VALUES, PagedCache, decode
from vllm_ironwood.kernels.attention.spans import Ref
from vllm_ironwood.kernels.attention.turboquant import RESIDUALS, multiply
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.specs import FP8_BITS, LANES, Codec, Stage

# Read as FP8, the bytes 0 to 15 are the subnormal numbers and the first binade: that many times this.
FP8_SMALLEST = 2.0**-9


class Block(NamedTuple):
    keys_vmem: PagedCache  # shaped like one page that holds `block_keys`
    rotations_vmem: Ref  # with a codec, its rotations
    position: Array  # of its first key


class Step(NamedTuple):
    """The keys start:start + size of a block. Only the last `overshoot` of them may be past the last query."""

    block: Block
    start: Array | int
    size: int
    overshoot: int

    @property
    def position(self) -> Array:
        return self.block.position + self.start

    @property
    def tokens(self) -> pl.Slice:
        return pl.ds(self.start if isinstance(self.start, int) else pl.multiple_of(self.start, MATRIX_SIDE), self.size)

    def so_far(self, sums: Array) -> Array:
        """A select in the shadow of the matrix units is cheaper than clearing the sums before the first step."""
        return jnp.where(self.position > 0, sums, 0)

    def split(self, size: int) -> list["Step"]:
        return [
            self._replace(start=self.start + end - size, size=size, overshoot=self.overshoot - (self.size - end))
            for end in range(size, self.size + 1, size)
        ]


@dataclass(frozen=True)
class Reader:
    """Reads pages of floats."""

    step: Step
    head: Array | int
    keys: Array  # in the sequence
    dtype: DTypeLike  # of the queries

    def scores(self, q: Array, factor: float) -> Array:
        return multiply(q, decode(self._load(KEYS), self.dtype), contract=(1, 1)) * factor

    def weigh(self, weights: Array) -> Array:
        """The weighted sums of the values, f32[rows, head_dim]."""
        return multiply(weights.astype(self.dtype), decode(self._written(self._load(VALUES), axis=0), self.dtype))

    def _load(self, kind: int) -> Array:
        return self.step.block.keys_vmem.pages[kind, self.head, self.step.tokens]

    def _written(self, array: Array, *, axis: int) -> Array:
        """What is past the sequence's end may be NaN, which a weight of zero would not hide."""
        if (sure := max(self.step.size - self.step.overshoot, 0)) >= self.step.size:
            return array
        *known, tail = jnp.split(array, [sure], axis) if sure else [array]
        is_written = lax.broadcasted_iota(jnp.int32, tail.shape, axis) < self.keys - self.step.position - sure
        return jnp.concatenate([*known, jnp.where(is_written, tail, 0)], axis)


class CodeReader(Reader):
    """Reads TurboQuant pages for a few queries. The codes go into the matmuls, whose results are then put right."""

    def scores(self, q: Array, factor: float) -> Array:
        scores = self._stage_scores(self.codec.keys, q, factor)
        if self.codec.qjl:
            rotated = multiply(q, self.step.block.rotations_vmem[RESIDUALS], contract=(1, 1)).astype(self.dtype)
            scores += self._stage_scores(self.codec.residuals, rotated, factor)
        return scores

    def weigh(self, weights: Array) -> Array:
        stage = self.codec.values
        scaled = (weights * self._written(self._scales(stage), axis=1)).astype(self.dtype)
        return multiply(scaled, decode(self._codes(stage), self.dtype), contract=(1, 1)) - self._excess(stage, scaled)

    @property
    def codec(self) -> Codec:
        assert self.step.block.keys_vmem.codec
        return self.step.block.keys_vmem.codec

    def _stage_scores(self, stage: Stage, q: Array, factor: float) -> Array:
        products = multiply(q, decode(self._codes(stage), self.dtype))
        return (products - self._excess(stage, q)) * (self._scales(stage) * factor)

    def _excess(self, stage: Stage, rows: Array) -> Array | int:
        """By how much each row's product with the codes exceeds that with the levels."""
        if not stage.midpoint:
            return 0
        return rows.astype(jnp.float32).sum(axis=1, keepdims=True) * (stage.midpoint * FP8_SMALLEST)

    def _scales(self, stage: Stage) -> Array:
        """f32[1, keys], to suit `_codes`."""
        scales = self.step.block.keys_vmem.scales[stage.index, self.head, :, self.step.tokens]
        return scales if stage.bits == FP8_BITS else scales / FP8_SMALLEST

    def _codes(self, stage: Stage) -> Array:
        """fp8[head_dim, keys]. A shift and a mask of 32-bit words give each code a byte, four codes at a time."""
        pages_vmem = self.step.block.keys_vmem.pages
        first = stage.first_bit
        fields = []
        for width in stage.fields:
            rows = jnp.concatenate([pages_vmem[first + bit, self.head, :, self.step.tokens] for bit in range(width)])
            if width == FP8_BITS:
                return pltpu.bitcast(rows, FP8)
            words = pltpu.bitcast(rows, jnp.int32)
            place = stage.bits & (width - 1)
            mask = 0x01010101 * (2**width - 1) << place
            fields.append(jnp.concatenate([_shift(words, place - shift) & mask for shift in range(0, 8, width)]))
            first += width
        return pltpu.bitcast(functools.reduce(jnp.bitwise_or, fields), FP8)


class WideningReader(CodeReader):
    """Reads TurboQuant pages for many queries, which share the cost of decoding the keys and values in full."""

    def scores(self, q: Array, factor: float) -> Array:
        return multiply(q, self._keys) * factor

    def weigh(self, weights: Array) -> Array:
        return multiply(weights.astype(self.dtype), self._values, contract=(1, 1))

    @functools.cached_property
    def _keys(self) -> Array:
        keys = self._widen(self.codec.keys, self._scales(self.codec.keys))
        if self.codec.qjl:
            residuals = self._widen(self.codec.residuals, self._scales(self.codec.residuals)).astype(self.dtype)
            keys += multiply(self.step.block.rotations_vmem[RESIDUALS], residuals, contract=(0, 0))
        return keys.astype(self.dtype)

    @functools.cached_property
    def _values(self) -> Array:
        return self._widen(self.codec.values, self._written(self._scales(self.codec.values), axis=1)).astype(self.dtype)

    def _widen(self, stage: Stage, scales: Array) -> Array:
        return (self._codes(stage).astype(jnp.float32) - stage.midpoint * FP8_SMALLEST) * scales


def reader_for(cache: PagedCache, *, rows: int) -> type[Reader]:
    """`rows` of queries share each key."""
    return Reader if not cache.codec else CodeReader if rows <= LANES else WideningReader


def _shift(words: Array, left: int) -> Array:
    return words << left if left > 0 else words >> -left if left else words
