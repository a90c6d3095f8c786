"""TurboQuant (arXiv 2504.19874): how a key or a value becomes a few bits for each coordinate, and a scale.

After a random rotation every vector's coordinates look like draws from one normal distribution, so one codebook suits
them all, with no calibration. Here its levels are evenly spaced, so a matrix unit can multiply the codes themselves.

Vectors are columns, [head_dim, tokens], as they are in a page. `encode` also runs inside the append kernel.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.specs import FP8_BITS, Codec, Stage

# By bits, the spacing that rounds a standard normal variable with the least squared error (Max, 1960).
SPACING = {1: 1.5958, 2: 0.9957, 3: 0.5860, 4: 0.3352}
# The two rotations: of every vector, and again of a key's residual.
VECTORS, RESIDUALS = range(2)
SEED = 2504


@functools.cache
def rotations(head_dim: int) -> np.ndarray:
    """f32[VECTORS or RESIDUALS, head_dim, head_dim], drawn uniformly. NumPy never changes what `RandomState` gives."""
    orthogonal, triangular = np.linalg.qr(np.random.RandomState(SEED).standard_normal((2, head_dim, head_dim)))
    return (orthogonal * np.sign(triangular.diagonal(axis1=1, axis2=2))[:, None]).astype(np.float32)


def encode(codec: Codec, rotations: Array, *, k: Array, v: Array) -> tuple[Array, Array]:
    """Return one head's codes, u8[bits, head_dim / 8, tokens], and scales, f32[stages, 1, tokens].

    k, v: [tokens, head_dim]. rotations: in the same type.
    """
    keys, values = (multiply(rotations[VECTORS], vectors, contract=(1, 1)) for vectors in (k, v))
    stages = [quantise(codec.keys, keys), quantise(codec.values, values)]
    if codec.qjl:
        levels, scale = stages[0]
        stages.append(signs_of(multiply(rotations[RESIDUALS], (keys - levels * scale).astype(rotations.dtype))))
    codes = [piece for stage, (levels, _) in zip(codec.stages, stages, strict=True) for piece in _pack(stage, levels)]
    return jnp.concatenate(codes).reshape(codec.bits, -1, len(k)), jnp.stack([scale for _, scale in stages])


def decode(codec: Codec, rotations: Array, codes: Array, scales: Array) -> tuple[Array, Array]:
    """The keys and values that one head's codes and scales stand for: f32[head_dim, tokens], still rotated."""
    keys, values, *residuals = (_unpack(stage, codes) * scales[stage.index] for stage in codec.stages)
    return keys + multiply(rotations[RESIDUALS], residuals[0], contract=(0, 0)) if codec.qjl else keys, values


def quantise(stage: Stage, columns: Array) -> tuple[Array, Array]:
    """Return each coordinate's nearest level, and the scale that gives a column of levels the vector's own length."""
    size = _root_mean_square(columns)
    unit = columns / jnp.where(size > 0, size, 1)
    if stage.bits == FP8_BITS:
        levels = unit.astype(FP8).astype(jnp.float32)
    else:
        levels = jnp.clip(jnp.floor(unit / SPACING[stage.bits]) + 0.5, -stage.midpoint, stage.midpoint)
    return levels, size / jnp.where(size > 0, _root_mean_square(levels), 1)


def signs_of(columns: Array) -> tuple[Array, Array]:
    """QJL: levels of +-0.5, and the scale with which their mean over all rotations is the vector itself."""
    size = len(columns)
    # The mean size of a coordinate, on the sphere where their mean square is 1.
    mean_size = math.sqrt(size / math.pi) * math.exp(math.lgamma(size / 2) - math.lgamma((size + 1) / 2))
    return jnp.where(columns >= 0, 0.5, -0.5), 2 / mean_size * _root_mean_square(columns)


def multiply(left: Array, right: Array, *, contract: tuple[int, int] = (1, 0)) -> Array:
    """A matmul over one axis of each, summed in float32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    dimensions = ((contract[:1], contract[1:]), ((), ()))
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def _root_mean_square(columns: Array) -> Array:
    return jnp.sqrt(jnp.mean(columns * columns, axis=0, keepdims=True))


def _pack(stage: Stage, levels: Array) -> list[Array]:
    """Rows of bytes for each field. The coordinates are split into as many runs as fit a byte, the first run lowest."""
    if stage.bits == FP8_BITS:
        return [lax.bitcast_convert_type(levels.astype(FP8), jnp.uint8)]
    codes = (levels + stage.midpoint).astype(jnp.int32)
    rows = []
    for width in stage.fields:
        runs = jnp.split((codes >> (stage.bits & (width - 1))) & (2**width - 1), 8 // width)
        rows.append(functools.reduce(jnp.bitwise_or, (run << (width * place) for place, run in enumerate(runs))))
    return [row.astype(jnp.uint8) for row in rows]


def _unpack(stage: Stage, codes: Array) -> Array:
    """The levels of one stage, f32[head_dim, tokens]."""
    levels = jnp.int32(0)
    first = stage.first_bit
    for width in stage.fields:
        rows = codes[first : first + width].reshape(-1, codes.shape[-1])
        if width == FP8_BITS:
            return lax.bitcast_convert_type(rows, FP8).astype(jnp.float32)
        field = jnp.concatenate([(rows >> shift) & (2**width - 1) for shift in range(0, 8, width)])
        levels = (levels << width) + field
        first = first + width
    return levels.astype(jnp.float32) - stage.midpoint
