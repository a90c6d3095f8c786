"""Builds a kernel's trial, and runs it in both forms. The devices compute nothing but the two programs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.doctor.compare import Difference, largest_difference
from vllm_ironwood.doctor.timing import device_seconds
from vllm_ironwood.doctor.trial import Trial
from vllm_ironwood.doctor.trials import attention, collectives, experts, gated_delta, projection, vision
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.select import select_kernels
from vllm_ironwood.parallel.arrays import to_devices
from vllm_ironwood.parallel.compiling import Compile, Lower, lower_and_compile
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.programs import compiler_options
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.kernel_choice import KernelsName

# By the names in `Kernels`. The collectives are last, since they are the likeliest to hang.
TRIALS = {
    "project": projection.trial,
    "gated_delta": gated_delta.trial,
    "paged_attention": attention.trial,
    "routed_experts": experts.trial,
    "vision_attention": vision.trial,
    "reduce_scatter": collectives.reduce_scatter_trial,
    "all_reduce": collectives.all_reduce_trial,
    "all_to_all": collectives.all_to_all_trial,
}


def kernels_of(deployment: Deployment) -> list[str]:
    """The operations for which this deployment runs a Pallas kernel."""
    has_experts = deployment.model.experts is not None
    runs = {
        "project": projection.kernel_form(deployment) is not None,
        "routed_experts": has_experts,
        "vision_attention": deployment.model.vision is not None,
        "reduce_scatter": bool(collectives.scatter_axes(deployment)),
        "all_reduce": not deployment.layout.spreads_rows,
        "all_to_all": bool(all_to_all_buckets(deployment)),
    }
    return [kernel for kernel in TRIALS if runs.get(kernel, True)]


@dataclass(frozen=True)
class Case:
    kernel: str
    deployment: Deployment
    mesh: Mesh
    workload: Workload
    label: str = ""  # tells apart the programs of two cases of one kernel

    @cached_property
    def trial(self) -> Trial:
        return TRIALS[self.kernel](self.deployment, self.workload)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(ALL_AXES) if self.trial.split else PartitionSpec())

    def programs(self) -> dict[str, Lower]:
        """The deployment's own form and then the reference, each by name with a function that lowers it."""
        forms: tuple[KernelsName, ...] = self.deployment.kernels, "reference"
        name = f"check_{self.label}{self.kernel}_{self.workload.bucket}"
        return {f"{name}_{form}": partial(self._lower, form) for form in forms}

    def compile(self, compile: Compile = lower_and_compile) -> list[Callable]:
        return [compile(name, lower) for name, lower in self.programs().items()]

    def compare(self, kernel: Callable, reference: Callable) -> Difference:
        inputs = self._put(self.trial.inputs)
        expected = reference(self._put(self.trial.cache), inputs)
        return largest_difference(kernel(self._put(self.trial.cache), inputs), expected)

    def time(self, kernel: Callable) -> float | None:
        return device_seconds(kernel, self._put(self.trial.cache), self._put(self.trial.inputs))

    def _put(self, arrays: Any) -> Any:
        return to_devices(arrays, self._shapes(arrays))

    def _shapes(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding), arrays)

    def _lower(self, form: KernelsName) -> Lowered:
        kernels, spec = select_kernels(form, chip=self.deployment.chip), self.sharding.spec

        def check(cache: Any, inputs: dict[str, Any]) -> tuple:
            return self.trial.call(kernels, cache, **inputs)

        # Results that are declared the same everywhere are not made so: each device keeps its own, and all are read.
        mapped = jax.shard_map(check, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        options = compiler_options(replace(self.deployment, kernels=form), self.mesh)
        shapes = self._shapes((self.trial.cache, self.trial.inputs))
        return jax.jit(mapped, donate_argnums=0, keep_unused=True, compiler_options=options).lower(*shapes)
