"""Weights as shapes, types and shardings, with no data. Every weights class describes itself through this."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.formats import SCALE_BLOCK, Format

SHARED_OUT = PartitionSpec("tp")


@dataclass(frozen=True)
class Shapes:
    """`split` names an axis to spread over all devices. Without it, every device holds the whole array."""

    deployment: Deployment
    mesh: Mesh
    are_shares: bool = False

    def shares(self) -> "Shapes":
        """For arrays that differ between a rank's devices. They lie end to end on the first axis."""
        return replace(self, are_shares=self.deployment.layout.tp > 1)

    def array(self, *shape: int, dtype: Any = None, split: int | None = None) -> Any:
        """A stand-in for an array, by default in the activations' type."""
        partition = PartitionSpec() if split is None else PartitionSpec(*[None] * split, ALL_AXES)
        if self.are_shares:
            shape, partition = (self.deployment.layout.tp * shape[0], *shape[1:]), SHARED_OUT
        sharding = NamedSharding(self.mesh, partition)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype or self.deployment.dtype), sharding=sharding)

    def float32(self, *shape: int, split: int | None = None) -> Any:
        return self.array(*shape, dtype=jnp.float32, split=split)

    def of_draft(self) -> "Shapes":
        """The draft head has formats of its own."""
        return replace(self, deployment=replace(self.deployment, model=self.deployment.model.draft_layer))

    def matrix(self, module: str, *shape: int, split: int | None = None) -> Matrix:
        """A matrix that a checkpoint may quantise."""
        *stack, inputs, outputs = shape
        form = self.deployment.form(module)
        if form.format is not Format.PLAIN and (inputs % SCALE_BLOCK or outputs % SCALE_BLOCK):
            raise ValueError(
                f"A {form.format} matrix of {inputs} x {outputs} is not made of whole {SCALE_BLOCK} x {SCALE_BLOCK} "
                "blocks; use the model's BF16 checkpoint."
            )
        arrays = form.arrays(inputs, outputs).items()
        return matrix_of({name: self.array(*stack, *a.shape, dtype=a.dtype, split=split) for name, a in arrays})
