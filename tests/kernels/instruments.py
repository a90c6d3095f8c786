"""The two ways to try a TPU kernel without a TPU."""

import functools

import jax
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.compilation.topology import compile_only_devices
from vllm_ironwood.kernels.target import Target

# Raises on a race or a read out of bounds, and fills memory that was never written with NaN.
INTERPRETER = Target(interpret=pltpu.InterpretParams(detect_races=True))


@functools.cache
def ironwood_devices():
    """The eight devices of one host. They compile, and cannot run."""
    return compile_only_devices("tpu7x:2x2x1")


def compile_for_ironwood(function, *shapes, donate_argnums=()):
    """Compile `function` for one device. Each argument is a pytree of anything with a shape and a dtype."""
    sharding = jax.sharding.make_single_device_sharding(ironwood_devices()[0])
    arguments = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)
    return jax.jit(function, donate_argnums=donate_argnums).lower(*arguments).compile()
