"""Arrays as shapes, types and shardings, with no data."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.weight import MatrixSpec, TableSpec, WeightSpec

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

    def weight(self, weight: WeightSpec) -> Any:
        """A stand-in for one of the deployment's weights: a `Matrix`, or an array."""
        form = self.deployment.form_of(weight)
        if not isinstance(weight, MatrixSpec):
            split = 0 if isinstance(weight, TableSpec) else None
            return self._of_all_devices(weight.arrays(form)["values"], split=split)
        shapes = self.shares() if weight.shard else self
        split = 1 if weight.local_experts else None
        arrays = weight.arrays(form).items()
        return matrix_of({name: shapes._of_all_devices(own, split=split) for name, own in arrays}, form)

    def _of_all_devices(self, own: ArraySpec, *, split: int | None) -> Any:
        shape = [side * self.deployment.devices if axis == split else side for axis, side in enumerate(own.shape)]
        return self.array(*shape, dtype=own.dtype, split=split)
