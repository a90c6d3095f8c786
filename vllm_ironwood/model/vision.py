"""The vision tower: patches of pixels in, one embedding for each square of patches out.

A batch's images and frames lie end to end, and each device takes an equal run of their patches. Only keys and values
cross between devices, so one large image is worked on by all of them.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.kernels import Kernels, Matrix
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.model.rotary import Rotation
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs import VisionSpec

NORM_EPS = 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Array

    def __call__(self, x: Array, layer: Array | int = 0) -> Array:
        """The result is float32."""
        return dot(x.astype(self.weight.values.dtype), self.weight.values[layer]) + self.bias[layer]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LayerNorm:
    weight: Array
    bias: Array

    def __call__(self, x: Array, layer: Array | int = 0) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        normed = centred * lax.rsqrt((centred * centred).mean(axis=-1, keepdims=True) + NORM_EPS)
        return normed * self.weight[layer] + self.bias[layer]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VisionWeights:
    patch: Linear
    positions: Array  # [side * side, hidden]
    attention_norm: LayerNorm  # from here to `down`, stacked over the layers
    qkv: Linear
    out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    merge_norm: LayerNorm
    merge_up: Linear
    merge_down: Linear


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Patches:
    """The patches that make a token are consecutive. Padding is all zeros."""

    pixels: Array  # [patches, patch_values]
    coords: Array  # i32[2, patches]: row and column in the frame
    sides: Array  # i32[2, patches]: the frame's rows and columns
    starts: Array  # i32[patches]: the frame's first patch, counted over all devices


def vision_tower(weights: VisionWeights, patches: Patches, *, spec: VisionSpec, kernels: Kernels) -> Array:
    """Return the embeddings of this device's patches, [tokens, the language model's hidden]."""
    rotation = _rotation(patches.coords, spec)
    attend = partial(kernels.vision_attention, starts=patches.starts, ends=patches.starts + patches.sides.prod(axis=0))

    def block(layer: Array, x: Array) -> Array:
        qkv = weights.qkv(weights.attention_norm(x, layer), layer)
        q, k, v = (part.reshape(len(x), spec.heads, -1) for part in jnp.split(qkv, 3, axis=1))
        k, v = (_from_all_devices(own.astype(patches.pixels.dtype), kernels) for own in (rotation.apply(k), v))
        x += weights.out(attend(rotation.apply(q).astype(patches.pixels.dtype), k=k, v=v).reshape(x.shape), layer)
        return x + weights.down(jax.nn.gelu(weights.up(weights.mlp_norm(x, layer), layer), approximate=True), layer)

    x = weights.patch(patches.pixels) + _positions(weights.positions, patches, side=spec.table_side)
    squares = weights.merge_norm(lax.fori_loop(0, spec.layers, block, x)).reshape(-1, spec.token_patches * spec.hidden)
    return weights.merge_down(jax.nn.gelu(weights.merge_up(squares), approximate=False)).astype(patches.pixels.dtype)


def _from_all_devices(heads: Array, kernels: Kernels) -> Array:
    """Flat, since a TPU would pad each head on the links too."""
    return kernels.all_gather(heads.reshape(len(heads), -1), axes=ALL_AXES).reshape(-1, *heads.shape[1:])


def _positions(table: Array, patches: Patches, *, side: int) -> Array:
    """Stretch the learnt grid over each frame, corner to corner, and interpolate."""
    at = patches.coords * (side - 1) / jnp.maximum(patches.sides - 1, 1)
    before = jnp.floor(at).astype(jnp.int32)
    taps = [(jnp.minimum(before + step, side - 1), 1 - jnp.abs(at - before - step)) for step in (0, 1)]
    corners = [table[y[0] * side + x[1]] * (down[0] * across[1])[:, None] for y, down in taps for x, across in taps]
    return sum(corners[1:], corners[0])


def _rotation(coords: Array, spec: VisionSpec) -> Rotation:
    """Half of a head's pairs turn with the row, and half with the column."""
    pairs = spec.head_dim // 4
    frequencies = 1 / np.float32(spec.rope_theta) ** (np.arange(pairs, dtype=np.float32) / pairs)
    angles = jnp.concatenate([axis[:, None, None] * frequencies for axis in coords], axis=-1)
    return Rotation(jnp.cos(angles), jnp.sin(angles))
