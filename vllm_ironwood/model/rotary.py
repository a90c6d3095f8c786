"""Rotary positions on three axes: time, height and width. Text has the same position on all three."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.specs.model import AttentionSpec, Yarn


@dataclass(frozen=True)
class Rotation:
    cos: Array  # f32[tokens, 1, rotary_dim / 2]
    sin: Array

    @classmethod
    def at(cls, positions: Array, spec: AttentionSpec) -> "Rotation":
        """positions: i32[3, tokens]."""
        pairs = np.arange(spec.rotary_dim // 2)
        frequencies = 1 / np.float32(spec.rope_theta) ** (pairs / len(pairs)).astype(np.float32)
        if spec.yarn:
            frequencies *= _stretch(pairs, spec, spec.yarn)
        # The axes take turns over the frequencies; once height and width have had their sections, time gets the rest.
        axes = np.where(pairs // 3 < np.take(spec.rope_sections, pairs % 3), pairs % 3, 0)
        time, height, width = positions[:, :, None, None].astype(jnp.float32)
        angles = jnp.where(axes == 1, height, jnp.where(axes == 2, width, time)) * frequencies
        length = spec.yarn.attention_factor if spec.yarn else 1
        return cls(length * jnp.cos(angles), length * jnp.sin(angles))

    def apply(self, x: Array) -> Array:
        """Turn the first rotary_dim dimensions of f32[*tokens, heads, head_dim], and leave the others."""
        half = self.cos.shape[-1]
        cos, sin = (turn.reshape(*x.shape[:-2], 1, half) for turn in (self.cos, self.sin))
        a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def _stretch(pairs: np.ndarray, spec: AttentionSpec, yarn: Yarn) -> np.ndarray:
    """What YaRN multiplies each frequency by: a ramp from 1 down to 1 / factor."""

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(yarn.original_max_position_embeddings / (math.tau * times), spec.rope_theta)

    start, end = map(pair_that_turns, (yarn.beta_fast, yarn.beta_slow))
    if yarn.truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, spec.rotary_dim - 1)
    ramp = np.clip((pairs - start) / (end - start or 0.001), 0, 1)
    return (1 - ramp + ramp / yarn.factor).astype(np.float32)
