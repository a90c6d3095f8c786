"""Builds a kernel's trial, and runs it in both forms. The devices compute nothing but the two programs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from vllm_ironwood.compilation.device_layouts import accepting_any_layout
from vllm_ironwood.compilation.lowering import Compile, Lower, lower_and_compile
from vllm_ironwood.costs.dispatch import all_to_all_buckets
from vllm_ironwood.doctor.compare import Difference, largest_difference
from vllm_ironwood.doctor.deadline import deadline
from vllm_ironwood.doctor.faults import CheckFailed, Fault, Workaround, describe
from vllm_ironwood.doctor.timing import device_seconds
from vllm_ironwood.doctor.trial import Trial
from vllm_ironwood.doctor.trials import attention, collectives, experts, gated_delta, projection, vision
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels import select_kernels
from vllm_ironwood.parallel.arrays import to_devices
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.programs import compiler_options
from vllm_ironwood.specs import Deployment, KernelsName, Operation

type OnHang = Callable[[Fault], None]  # the process ends when it returns

# Each is far more than a sound kernel should need: a run on a TPU is milliseconds of work, and a transfer.
COMPILE_SECONDS = 900
RUN_SECONDS = {"pallas": 120, "interpret": 900}

# By the names in `Kernels`. The collectives are last, since they are the likeliest to hang.
TRIALS: dict[Operation, Callable[[Deployment, Workload], Trial]] = {
    "project": projection.trial,
    "gated_delta": gated_delta.trial,
    "paged_attention": attention.trial,
    "routed_experts": experts.trial,
    "vision_attention": vision.trial,
    "reduce_scatter": collectives.reduce_scatter_trial,
    "all_reduce": collectives.all_reduce_trial,
    "all_to_all": collectives.all_to_all_trial,
}


def kernels_of(deployment: Deployment) -> list[Operation]:
    """The operations for which this deployment runs a Pallas kernel."""
    runs = {
        "project": projection.kernel_form(deployment) is not None,
        "routed_experts": deployment.model.experts is not None,
        "vision_attention": deployment.model.vision is not None,
        "reduce_scatter": bool(collectives.scatter_axes(deployment)),
        "all_reduce": not deployment.layout.shards_tokens,
        "all_to_all": bool(all_to_all_buckets(deployment)),
    }
    return [kernel for kernel in TRIALS if runs.get(kernel, True) and deployment.uses_kernel(kernel)]


class Programs(NamedTuple):
    reference: Callable
    kernel: Callable


@dataclass(frozen=True)
class Case:
    kernel: Operation
    deployment: Deployment
    mesh: Mesh
    workload: Workload
    label: str = ""  # tells apart the programs of two cases of one kernel

    @cached_property
    def trial(self) -> Trial:
        return TRIALS[self.kernel](self.deployment, self.workload)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(ALL_AXES) if self.trial.sharded else PartitionSpec())

    @property
    def run_seconds(self) -> float:
        return RUN_SECONDS[self.deployment.kernels]

    def programs(self) -> dict[str, Lower]:
        """The reference and then the deployment's own form, each by name with a function that lowers it."""
        forms: tuple[KernelsName, ...] = "reference", self.deployment.kernels
        name = f"check_{self.label}{self.kernel}_{self.workload.bucket}"
        return {f"{name}_{form}": partial(self._lower, form) for form in forms}

    def compile(self, compile: Compile = lower_and_compile, *, on_hang: OnHang) -> Programs:
        """Like `compare` and `time`, it raises only CheckFailed."""
        compiled: dict[str, Any] = {}
        workarounds: tuple[Workaround, ...] = "unchecked", "reference"
        for (name, lower), workaround in zip(self.programs().items(), workarounds, strict=True):
            with self._watched("compile", COMPILE_SECONDS, workaround, on_hang):
                compiled[name] = compile(name, lower)
        with self._watched("compile", COMPILE_SECONDS, "unchecked", on_hang):
            self.trial  # noqa: B018 - stored programs have not made it, and hosts must not wait for that in a run
            return Programs(*accepting_any_layout(compiled).values())

    def compare(self, programs: Programs, *, on_hang: OnHang) -> Difference:
        """Each part is waited for, so that a hang or an error is not blamed on the next."""
        with self._watched("run", self.run_seconds, "unchecked", on_hang):
            inputs = self._put(self.trial.inputs)
            expected = jax.block_until_ready(programs.reference(self._put(self.trial.cache), inputs))
            cache = jax.block_until_ready(self._put(self.trial.cache))
        with self._watched("run", self.run_seconds, "reference", on_hang):
            actual = jax.block_until_ready(programs.kernel(cache, inputs))
        with self._watched("read the results", self.run_seconds, "unchecked", on_hang):
            return largest_difference(actual, expected)

    def time(self, programs: Programs, *, on_hang: OnHang) -> float | None:
        with self._watched("run under the profiler", self.run_seconds, "reference", on_hang):
            return device_seconds(programs.kernel, self._put(self.trial.cache), self._put(self.trial.inputs))

    @contextmanager
    def _watched(self, verb: str, seconds: float, workaround: Workaround, on_hang: OnHang) -> Iterator[None]:
        subject = f"The {self.kernel} kernel"
        if workaround == "unchecked":
            subject = f"The check of {self.kernel}, and not its kernel,"
        hang = Fault(self.kernel, f"{subject} hangs: it did not {verb} within {seconds} s.", workaround)
        try:
            with deadline(seconds, partial(on_hang, hang)):
                yield
        except Exception as cause:
            raise CheckFailed(
                Fault(self.kernel, f"{subject} failed to {verb}: {describe(cause)}", workaround)
            ) from cause

    def _put(self, arrays: Any) -> Any:
        return to_devices(arrays, self._shapes(arrays))

    def _shapes(self, arrays: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding), arrays)

    def _lower(self, form: KernelsName) -> Lowered:
        call = partial(self.trial.call, getattr(select_kernels(form, chip=self.deployment.chip), self.kernel))
        spec = self.sharding.spec

        def check(cache: Any, inputs: dict[str, Any]) -> tuple:
            return (call(**inputs), None) if cache is None else call(cache, **inputs)

        # Results that are declared the same everywhere are not made so: each device keeps its own, and all are read.
        mapped = jax.shard_map(check, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        options = compiler_options(replace(self.deployment, kernels=form), self.mesh)
        shapes = self._shapes((self.trial.cache, self.trial.inputs))
        return jax.jit(mapped, donate_argnums=0, keep_unused=True, compiler_options=options).lower(*shapes)
