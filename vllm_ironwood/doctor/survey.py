"""The full form: every kernel in each of its number formats, on each kind of step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import jax

from vllm_ironwood.costs.precision import USUAL_PRECISION
from vllm_ironwood.doctor.case import TRIALS, Case, kernels_of
from vllm_ironwood.doctor.faults import CheckFailed, Fault, Workaround
from vllm_ironwood.doctor.trials.projection import kernel_form
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.specs import Deployment, Format, Layout, PagedLayout, Precision, RecurrentLayout
from vllm_ironwood.specs.chip import CHIPS, TPU7X, Chip
from vllm_ironwood.specs.config import read_model, read_vision
from vllm_ironwood.specs.flagship import FLAGSHIP_CONFIG, FP8_CONFIG, VISION_CONFIG
from vllm_ironwood.specs.quantization import EXPERTS, Quantization
from vllm_ironwood.specs.shards import shard_of

BY_HEADS = ("gated_delta", "paged_attention")
OTHER_LAYOUTS = ("all_reduce", "all_to_all")  # DP on one host uses neither, but any mesh can run them
# The interpreter calls into Python for every load and copy, on every device.
SMALL_DEVICES = 2
SMALL_TOKENS = 32
SMALL_CONTEXT = 512
SMALL_SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}


@dataclass(frozen=True)
class Finding:
    """A row of the report. It is unfinished until the kernel has returned or raised."""

    kernel: str
    formats: str
    step: str
    result: Literal["ok", "failed", "unfinished"] = "unfinished"
    error: float | None = None
    limit: float | None = None
    seconds: float | None = None
    floor_seconds: float | None = None
    note: str = ""
    way_on: Workaround | None = None  # the report's key for it

    @classmethod
    def unfinished(cls, case: Case) -> "Finding":
        deployment = case.deployment
        formats = {
            "gated_delta": f"{deployment.recurrent.state_dtype} states",
            "paged_attention": f"{deployment.paged.dtype} pages",
            "vision_attention": f"{deployment.dtype} patches",
            **dict.fromkeys(("reduce_scatter", *OTHER_LAYOUTS), f"{deployment.dtype} sums"),
        }
        weights = str(kernel_form(deployment) if case.kernel == "project" else deployment.form(EXPERTS[0]))
        split = f", TP {deployment.layout.tp}" if deployment.layout.tp > 1 else ""
        return cls(case.kernel, formats.get(case.kernel, weights) + split, case.workload.name)


def examine(case: Case, *, on_hang: Callable[[Finding], None]) -> Finding:
    """Whatever goes wrong becomes the finding's note. After `on_hang` the process ends."""
    case = replace(case)  # the copy takes its inputs with it when it goes
    finding = replace(Finding.unfinished(case), result="failed")

    def failed(fault: Fault) -> Finding:
        return replace(finding, note=fault.text, way_on=fault.workaround)

    def hung(fault: Fault) -> None:
        on_hang(failed(fault))

    try:
        programs = case.compile(on_hang=hung)
        error, place = case.compare(programs, on_hang=hung)
        finding = replace(finding, error=error, limit=case.trial.limit)
        if error > case.trial.limit:
            return failed(Fault(case.kernel, f"The largest error is that of {place}."))
        if case.deployment.kernels == "pallas":
            seconds = case.time(programs, on_hang=hung)
            note = "" if seconds else "Not timed: the profiler recorded no program on a TPU."
            floor_seconds = case.trial.floor_seconds(case.deployment.chip)
            finding = replace(finding, seconds=seconds, floor_seconds=floor_seconds, note=note)
        return replace(finding, result="ok")
    except CheckFailed as failure:
        return failed(failure.fault)


def plan_survey(devices: Sequence[jax.Device]) -> list[Case]:
    """On a TPU the shapes are the 397B's. Anywhere else they are small, and the interpreter takes the mixed step."""
    served = flagship_deployment(devices)
    if served.kernels == "pallas":
        workloads = [Workload.decode(served), Workload.prefill(served), Workload.mixed(served)]
    else:
        workloads = [Workload.mixed(served, context=SMALL_CONTEXT)]
    cases = (
        Case(kernel, deployment, mesh_for(deployment, devices), workload)
        for kernel in TRIALS
        for deployment in (*_variants(served), *[_one_rank(served)] * (kernel in BY_HEADS))
        for workload in workloads
        if kernel in kernels_of(deployment) or (kernel in OTHER_LAYOUTS and served.devices > 1)
    )
    return list({Finding.unfinished(case): case for case in cases}.values())  # one for each row


def flagship_deployment(devices: Sequence[jax.Device]) -> Deployment:
    """What `vllm serve` makes of the FP8 397B by default, or a miniature of it for the interpreter."""
    on_tpu = devices[0].platform == "tpu"
    config = FLAGSHIP_CONFIG | {"quantization_config": FP8_CONFIG}
    model = read_model(config if on_tpu else config | SMALL_SIZES)
    return Deployment(
        model=model,
        chip=_chip(devices) if on_tpu else TPU7X,
        layout=Layout(len(devices) if on_tpu else min(len(devices), SMALL_DEVICES)),
        max_num_seqs=64,
        max_tokens=1024 if on_tpu else SMALL_TOKENS,
        dtype="bfloat16",
        precision=USUAL_PRECISION,
        kernels="pallas" if on_tpu else "interpret",
        paged=PagedLayout.of(model, dtype="bfloat16"),
        recurrent=RecurrentLayout.of(model, state_dtype="float32", conv_dtype="bfloat16"),
    )


def _chip(devices: Sequence[jax.Device]) -> Chip:
    for chip in CHIPS:
        if chip.device_kind == devices[0].device_kind and len(devices) in (1, 2, 4, 8):
            return chip
    raise ValueError(
        f"The kernels are not built for {len(devices)} devices of {devices[0].device_kind}; use one host of "
        f"{' or '.join(chip.name for chip in CHIPS)}, or set JAX_PLATFORMS=cpu to run them in the interpreter."
    )


def _one_rank(served: Deployment) -> Deployment:
    """It leaves a device the fewest heads."""
    layout = Layout(1, served.devices)
    shard = shard_of(served.model, layout)
    paged = replace(served.paged, kv_heads=shard.attention.kv_heads)
    return replace(served, layout=layout, paged=paged, recurrent=replace(served.recurrent, **vars(shard.delta_net)))


def _variants(served: Deployment) -> Iterator[Deployment]:
    """Each changes a flag, or the checkpoint, in a way that takes some kernel down another path."""
    yield served
    tower = VISION_CONFIG if served.kernels == "pallas" else VISION_CONFIG | {"hidden_size": 144, "num_heads": 2}
    yield replace(served, model=replace(served.model, vision=read_vision(tower)))
    yield replace(served, precision="checkpoint")
    yield replace(served, model=replace(served.model, quantization=Quantization()))
    for format in (Format.NVFP4, Format.MXFP4):
        four_bits = replace(served.model.quantization, kept=dict.fromkeys(served.model.quantization.kept, format))
        for precision in get_args(Precision):
            yield replace(served, model=replace(served.model, quantization=four_bits), precision=precision)
    yield replace(served, paged=replace(served.paged, dtype="float8_e4m3fn"))
    yield replace(served, paged=replace(served.paged, dtype="turboquant_4bit_nc"))  # it needs subnormal FP8 numbers
    yield replace(served, recurrent=replace(served.recurrent, state_dtype="bfloat16"))
