"""The SwiGLU network of a dense model, which is also a mixture's shared expert. Weights are stacked over all layers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels import Matrix
from vllm_ironwood.model.step import Step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlpWeights:
    gate: Matrix
    up: Matrix
    down: Matrix


def mlp(weights: MlpWeights, x: Array, *, layer: Array, step: Step) -> Array:
    """x and the result: [tokens, hidden]. With a shard of the weights, the result is a partial sum."""
    project = partial(step.project, layer=layer)
    gate = jax.nn.silu(project(weights.gate, x).astype(jnp.float32))
    return project(weights.down, (gate * project(weights.up, x)).astype(x.dtype))
