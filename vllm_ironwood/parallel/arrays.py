"""Trees of sharded shapes, as the weights and the runner's state describe themselves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Lowered


def lower_zeros(shapes: Any, compiler_options: dict[str, Any] | None = None) -> Lowered:
    """A program that makes the tree. Each device makes its own shard, so nothing passes through the host."""
    shardings = jax.tree.map(lambda shape: shape.sharding, shapes)

    def zeros() -> Any:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    return jax.jit(zeros, out_shardings=shardings, compiler_options=compiler_options).lower()


def partitions(shapes: Any) -> Any:
    """The tree's partition specs, for `jax.shard_map`."""
    return jax.tree.map(lambda shape: shape.sharding.spec, shapes)


def to_devices(arrays: Any, shapes: Any) -> Any:
    """Every host must hold the same `arrays`."""
    if jax.process_count() == 1:
        return jax.device_put(arrays, jax.tree.map(lambda shape: shape.sharding, shapes))

    def put(array: Any, shape: Any) -> jax.Array:
        """`device_put` would send the array between the hosts, to compare it."""
        if isinstance(array, jax.Array):
            return array
        return jax.make_array_from_callback(shape.shape, shape.sharding, lambda index: array[index])

    return jax.tree.map(put, arrays, shapes)
