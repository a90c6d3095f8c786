"""The short form: before a TPU serves, each kernel that it will use meets its reference on one mixed step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from jax.sharding import Mesh

from vllm_ironwood.compilation.lowering import Compile, Lower, lower_and_compile
from vllm_ironwood.doctor.case import Case, Programs, kernels_of
from vllm_ironwood.doctor.faults import CheckFailed, Fault, describe, refusal
from vllm_ironwood.doctor.trials.experts import kernel_variant
from vllm_ironwood.doctor.trials.projection import kernel_form
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.log import logger
from vllm_ironwood.specs import EXPERTS, Deployment, Operation, round_up

type Gather = Callable[[Any], list]  # waits for all hosts, and returns the value of each

CHECKED = ("pallas",)  # the interpreter is for tests, which make this comparison themselves


def on_one_host(own: Any) -> list:
    return [own]


def check_kernels(
    deployment: Deployment,
    mesh: Mesh,
    *,
    compile: Compile = lower_and_compile,
    settings: Mapping[str, Any] | None = None,
    gather: Gather = on_one_host,
) -> list[Operation]:
    """Return the kernels that were checked, or raise ValueError with all that are wrong. A hang ends the process.

    `settings` are the user's --additional-config, for the remedy.
    """
    cases, faults = _plan(deployment, mesh)
    check = _Check(deployment, settings or {}, gather, faults)
    compiled = [(case, programs) for case in cases if (programs := check.compile(case, compile))]
    check.run(compiled)
    if check.faults:
        raise ValueError(check.refusal())
    return list(dict.fromkeys(case.kernel for case in cases))


def check_programs(deployment: Deployment, mesh: Mesh) -> dict[str, Lower]:
    """All that `check_kernels` asks to have compiled, for building it ahead. The mesh need not be able to run."""
    cases, _ = _plan(deployment, mesh)
    return {name: lower for case in cases for name, lower in case.programs().items()}


@dataclass
class _Check:
    """Hosts share each outcome. So all launch the same programs, none is timed while another compiles, and all give
    the same remedy."""

    deployment: Deployment
    settings: Mapping[str, Any]
    gather: Gather
    faults: list[Fault]
    not_run: list[Operation] = field(default_factory=list)

    def compile(self, case: Case, compile: Compile) -> Programs | None:
        self.not_run.append(case.kernel)
        programs, fault = _attempt(partial(case.compile, compile, on_hang=self._log_hang))
        return None if self._any_host_has(fault, case) else programs

    def run(self, compiled: Sequence[tuple[Case, Programs]]) -> None:
        """It goes on after a wrong result. An error may have halted a device, on which all others would then fail."""
        for number, (case, programs) in enumerate(compiled, start=1):
            step = f"{number} of {len(compiled)}, on {case.workload.bucket:,} tokens"
            logger.info("Checking the %s kernel (%s). It has %d s.", case.kernel, step, case.run_seconds)
            self.not_run.remove(case.kernel)
            wrong, failed = _attempt(partial(self._compare, case, programs))
            self._any_host_has(wrong, case)
            if self._any_host_has(failed, case):
                return

    def refusal(self) -> str:
        text = refusal(self.faults, self.deployment, self.settings)
        suspects = {fault.kernel for fault in self.faults}
        if rest := [kernel for kernel in dict.fromkeys(self.not_run) if kernel not in suspects]:
            text += f"\nThe next start will check {', '.join(rest)}, which this one could not."
        return text

    def _compare(self, case: Case, programs: Programs) -> Fault | None:
        error, place = case.compare(programs, on_hang=self._log_hang)
        if error <= case.trial.limit:
            return None
        text = (
            f"The {case.kernel} kernel disagrees with its reference: the relative error of {place} is {error:.2g}, "
            f"and the limit is {case.trial.limit:.2g}."
        )
        return Fault(case.kernel, text)

    def _any_host_has(self, own: Fault | None, case: Case) -> bool:
        try:
            faults = [fault for fault in self.gather(own) if fault]
        except RuntimeError as cause:
            text = f"Another host was lost during the check of {case.kernel}; its log says if that kernel hung."
            self.faults.append(own or Fault(case.kernel, text))
            raise ValueError(self.refusal()) from cause
        self.faults += faults[:1]
        return bool(faults)

    def _log_hang(self, fault: Fault) -> None:
        self.faults.append(fault)
        logger.error("%s", self.refusal())


def _attempt[T](work: Callable[[], T]) -> tuple[T | None, Fault | None]:
    try:
        return work(), None
    except CheckFailed as failure:
        logger.exception("%s", failure)
        return None, failure.fault


def _plan(deployment: Deployment, mesh: Mesh) -> tuple[list[Case], list[Fault]]:
    """The faults are those of kernels that cannot be tiled for this model."""
    cases: list[Case] = []
    faults = []
    for kernel in kernels_of(deployment) if deployment.kernels in CHECKED else ():
        try:
            cases += list(_cases(kernel, deployment, mesh)) if kernel not in deployment.unchecked else []
        except ValueError as cause:
            faults.append(Fault(kernel, f"The {kernel} kernel failed to compile: {describe(cause)}"))
    return cases, faults


def _cases(kernel: Operation, deployment: Deployment, mesh: Mesh) -> Iterator[Case]:
    if kernel == "project":
        yield from _projection_cases(deployment, mesh)
    elif kernel == "routed_experts":
        yield from _expert_cases(deployment, mesh, deployment.all_buckets)
        draft = replace(deployment, model=deployment.model.draft_layer)
        if deployment.drafts and draft.form(EXPERTS[0]) != deployment.form(EXPERTS[0]):
            # The head's experts see one token for each request.
            yield from _expert_cases(draft, mesh, [draft.padded(draft.max_num_seqs)], label="draft_")
    else:
        yield Case(kernel, deployment, mesh, Workload.mixed(deployment))


def _projection_cases(deployment: Deployment, mesh: Mesh) -> Iterator[Case]:
    """One for each format that goes through a kernel."""
    quantization = deployment.model.quantization
    for format in sorted(set(quantization.kept.values())):
        kept = {path: own for path, own in quantization.kept.items() if own is format}
        alone = replace(deployment, model=replace(deployment.model, quantization=replace(quantization, kept=kept)))
        if kernel_form(alone):
            yield Case("project", alone, mesh, Workload.mixed(deployment), label=f"{format.name.lower()}_")


def _expert_cases(deployment: Deployment, mesh: Mesh, buckets: Sequence[int], *, label: str = "") -> Iterator[Case]:
    """Each variant of the kernel that the buckets take is checked, at the largest of them."""
    workloads = (Workload.mixed(deployment, bucket=bucket) for bucket in buckets)
    for workload in {kernel_variant(deployment, workload): workload for workload in workloads}.values():
        yield Case("routed_experts", _with_few_experts(deployment, workload), mesh, workload, label)


def _with_few_experts(deployment: Deployment, workload: Workload) -> Deployment:
    """Inputs take long to make. Fewer experts serve if tokens also pick fewer, and the kernel keeps its variant."""
    experts = deployment.model.experts
    assert experts
    top_k = min(experts.top_k, 2)
    count = round_up(experts.count * top_k // experts.top_k, deployment.devices)
    fewer = replace(deployment, model=replace(deployment.model, experts=replace(experts, count=count, top_k=top_k)))
    return fewer if kernel_variant(fewer, workload) == kernel_variant(deployment, workload) else deployment
