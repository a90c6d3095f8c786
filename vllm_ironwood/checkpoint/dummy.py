"""Random weights, for trying a deployment's speed and memory without its checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vllm_ironwood.compilation.lowering import Compile, lower_and_compile
from vllm_ironwood.model.qwen import QwenWeights

SPREAD = 0.02  # small enough for activations to stay finite
SMALL_BYTES = 0x0F0F0F0F  # a word of such bytes can be 4-bit values, or their groups' steps


def dummy_weights(shapes: QwenWeights, *, seed: int, compile: Compile = lower_and_compile) -> QwenWeights:
    """Fill `shapes`, from `QwenWeights.abstract`."""
    leaves, structure = jax.tree.flatten(shapes)

    def draw(key: Array, leaf: jax.ShapeDtypeStruct) -> Array:
        # One matrix is repeated over a stack: drawing all of it in float32 would not fit.
        if leaf.dtype == jnp.uint32:
            values = jax.random.bits(key, leaf.shape[-2:]) & SMALL_BYTES
        else:
            least = SPREAD / 2 if leaf.dtype == jnp.float8_e8m0fnu else -SPREAD  # that type has no sign
            values = jax.random.uniform(key, leaf.shape[-2:], minval=least, maxval=SPREAD)
        return jnp.broadcast_to(values.astype(leaf.dtype), leaf.shape)

    def draw_all(seed: Array) -> list[Array]:
        key = jax.random.key(seed, impl="rbg")
        return [draw(jax.random.fold_in(key, index), leaf) for index, leaf in enumerate(leaves)]

    program = jax.jit(draw_all, out_shardings=[leaf.sharding for leaf in leaves])
    word = np.uint32(seed % 2**32)
    return jax.tree.unflatten(structure, compile("dummy_weights", lambda: program.lower(word))(word))
