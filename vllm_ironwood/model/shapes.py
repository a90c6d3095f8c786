"""Arrays as shapes, types and shardings, with no data."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.specs import ArraySpec, Deployment, LowRank, MatrixSpec, TableSpec, WeightSpec


@dataclass(frozen=True)
class Shapes:
    """`split` names an axis to spread over all devices. Without it, every device holds the whole array."""

    deployment: Deployment
    mesh: Mesh

    def array(self, *shape: int, dtype: Any = None, split: int | None = None) -> Any:
        """A stand-in for an array, by default in the activations' type."""
        partition = PartitionSpec() if split is None else PartitionSpec(*[None] * split, ALL_AXES)
        return self._struct(shape, dtype or self.deployment.dtype, partition)

    def weight(self, weight: WeightSpec) -> Any:
        """A stand-in for one of the deployment's weights: a `Matrix`, or an array."""
        form = self.deployment.form_of(weight)
        if not isinstance(weight, MatrixSpec):
            split = 0 if isinstance(weight, TableSpec) else None
            return self.from_shard(weight.arrays(form)["values"], split=split)
        arrays = weight.arrays(form)
        if weight.shard and self.deployment.layout.tp > 1:
            return matrix_of({name: self._of_a_rank(own) for name, own in arrays.items()}, form)
        split = 1 if weight.local_experts else None
        return matrix_of({name: self.from_shard(own, split=split) for name, own in arrays.items()}, form)

    def adapters(self, slots: int) -> dict[str, LowRank]:
        """A stand-in for so many adapters, by the path of each weight that they may change."""
        assert self.deployment.lora
        adapters = {}
        for weight in self.deployment.adaptable_weights:
            own = self.deployment.lora.arrays(weight, self.deployment.dtype, slots=slots)
            is_sharded = isinstance(weight, MatrixSpec) and weight.shard
            adapters[weight.path] = LowRank(
                *(self._of_a_rank(array) if is_sharded else self.array(*array.shape) for array in own)
            )
        return adapters

    def from_shard(self, own: ArraySpec, *, split: int | None) -> Any:
        """A stand-in for the array of which each device holds `own`."""
        shape = [side * self.deployment.devices if axis == split else side for axis, side in enumerate(own.shape)]
        return self.array(*shape, dtype=own.dtype, split=split)

    def _of_a_rank(self, own: ArraySpec) -> Any:
        """The shards of a rank's devices lie end to end on the first axis."""
        return self._struct((self.deployment.layout.tp * own.shape[0], *own.shape[1:]), own.dtype, PartitionSpec("tp"))

    def _struct(self, shape: tuple[int, ...], dtype: Any, partition: PartitionSpec) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=NamedSharding(self.mesh, partition))
