"""How both kernels hold and move a sequence's data."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vllm_ironwood.costs.gated_delta import vmem_limit_bytes
from vllm_ironwood.kernels.target import Target

Ref = Any  # a Pallas reference, or a view of one


class Copy(NamedTuple):
    source: Ref
    destination: Ref
    needed: Array | bool = True


def start(copies: Iterable[Copy], semaphore: Ref) -> None:
    for source, destination, needed in copies:
        pl.when(needed)(pltpu.make_async_copy(source, destination, semaphore).start)


def wait(copies: Iterable[Copy], semaphore: Ref) -> None:
    for source, destination, needed in copies:
        pl.when(needed)(pltpu.make_async_copy(source, destination, semaphore).wait)


def fill_folded(x: Array, folded_vmem: Ref) -> Array:
    """`x`, [tokens, heads, 128], with the type and the rows of zeros that it needs to be stored in `folded_vmem`."""
    return jnp.pad(x, [(0, 0), (0, folded_vmem.shape[1] - x.shape[1]), (0, 0)]).astype(folded_vmem.dtype)


def vmem_limit(buffers: Iterable[pl.MemoryRef], target: Target) -> int:
    arrays = (buffer for buffer in buffers if buffer.memory_space == pltpu.VMEM)
    return vmem_limit_bytes(sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays), target.chip)


def in_hbm(x: Array) -> Array:
    """XLA likes to keep small operands in VMEM, which turns their DMAs into loops of loads and stores."""
    return pltpu.with_memory_space_constraint(x, pltpu.HBM)
