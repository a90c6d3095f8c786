"""The short form: before a TPU serves, each kernel that it will use meets its reference on one mixed step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jax.sharding import Mesh

from vllm_ironwood.doctor.case import Case, kernels_of
from vllm_ironwood.doctor.trials.experts import form
from vllm_ironwood.doctor.trials.projection import kernel_form
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.parallel.compiling import Compile, Lower, lower_and_compile
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.quantization import EXPERTS
from vllm_ironwood.specs.tiles import round_up

CHECKED = ("pallas",)  # the interpreter is for tests, which make this comparison themselves
REMEDY = (
    """To serve without the Pallas kernels, add {"kernels": "reference"} to --additional-config. """
    "Please run `ironwood doctor` and attach its report to a bug."
)


def check_kernels(deployment: Deployment, mesh: Mesh, *, compile: Compile = lower_and_compile) -> list[str]:
    """Return the kernels that were checked, or raise ValueError at the first that is wrong."""
    checked = []
    for case in _cases(deployment, mesh):
        try:
            error, place = case.compare(*case.compile(compile))
        except Exception as cause:
            raise ValueError(f"The {case.kernel} kernel could not be checked: {cause}\n{REMEDY}") from cause
        if error > case.trial.limit:
            raise ValueError(
                f"The {case.kernel} kernel disagrees with its reference: the relative error of {place} is "
                f"{error:.2g}, and the limit is {case.trial.limit:.2g}. {REMEDY}"
            )
        checked.append(case.kernel)
    return list(dict.fromkeys(checked))


def check_programs(deployment: Deployment, mesh: Mesh) -> dict[str, Lower]:
    """All that `check_kernels` asks to have compiled, for building it ahead. The mesh need not be able to run."""
    return {name: lower for case in _cases(deployment, mesh) for name, lower in case.programs().items()}


def _cases(deployment: Deployment, mesh: Mesh) -> Iterator[Case]:
    for kernel in kernels_of(deployment) if deployment.kernels in CHECKED else ():
        if kernel == "project":
            yield from _projection_cases(deployment, mesh)
            continue
        if kernel != "routed_experts":
            yield Case(kernel, deployment, mesh, Workload.mixed(deployment))
            continue
        yield from _expert_cases(deployment, mesh, deployment.token_buckets)
        draft = replace(deployment, model=deployment.model.draft_layer)
        if deployment.drafts and draft.form(EXPERTS[0]) != deployment.form(EXPERTS[0]):
            # The head's experts see one token for each seat.
            yield from _expert_cases(draft, mesh, [draft.padded(draft.seats)], label="draft_")


def _projection_cases(deployment: Deployment, mesh: Mesh) -> Iterator[Case]:
    """One for each format that goes through a kernel."""
    quantization = deployment.model.quantization
    for format in sorted(set(quantization.kept.values())):
        kept = {path: own for path, own in quantization.kept.items() if own is format}
        alone = replace(deployment, model=replace(deployment.model, quantization=replace(quantization, kept=kept)))
        if kernel_form(alone):
            yield Case("project", alone, mesh, Workload.mixed(deployment), label=f"{format.name.lower()}_")


def _expert_cases(deployment: Deployment, mesh: Mesh, buckets: Sequence[int], *, label: str = "") -> Iterator[Case]:
    """Each form that the buckets take is checked, at the largest of them."""
    workloads = (Workload.mixed(deployment, bucket=bucket) for bucket in buckets)
    for workload in {form(deployment, workload): workload for workload in workloads}.values():
        yield Case("routed_experts", _with_few_experts(deployment, workload), mesh, workload, label)


def _with_few_experts(deployment: Deployment, workload: Workload) -> Deployment:
    """Inputs take long to make. Fewer experts serve if tokens also pick fewer, and the kernel keeps its form."""
    model, experts = deployment.model, deployment.model.experts
    assert experts
    top_k = min(experts.top_k, 2)
    count = round_up(experts.count * top_k // experts.top_k, deployment.devices)
    fewer = replace(deployment, model=replace(model, experts=replace(experts, count=count, top_k=top_k)))
    return fewer if form(fewer, workload) == form(deployment, workload) else deployment
