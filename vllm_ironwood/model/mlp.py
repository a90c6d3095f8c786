"""The SwiGLU network of a dense model, which is also a mixture's shared expert. Weights are stacked over all layers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.step import Step
from vllm_ironwood.specs.model import ModelSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MlpWeights:
    gate: Matrix
    up: Matrix
    down: Matrix

    @classmethod
    def abstract(cls, model: ModelSpec, shapes: Shapes) -> "MlpWeights":
        shapes = shapes.shares() if shapes.deployment.layout.splits_mlp(model) else shapes
        return cls(
            gate=shapes.matrix("gate_proj", model.layers, model.hidden, model.mlp_width),
            up=shapes.matrix("up_proj", model.layers, model.hidden, model.mlp_width),
            down=shapes.matrix("down_proj", model.layers, model.mlp_width, model.hidden),
        )


def mlp(weights: MlpWeights, x: Array, *, layer: Array, step: Step) -> Array:
    """x and the result: [tokens, hidden]. With a share of the weights, the result is a part of a sum."""
    project = partial(step.kernels.project, layer=layer)
    gate = jax.nn.silu(project(weights.gate, x).astype(jnp.float32))
    return project(weights.down, (gate * project(weights.up, x)).astype(x.dtype))
