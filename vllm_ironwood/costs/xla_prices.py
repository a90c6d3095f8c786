"""The work between the kernels and the collectives, at the chip's peak rates: projections, the head and the sampler."""

import math
from collections.abc import Iterable

from vllm_ironwood.costs.memory import adapter_arrays, held_bytes, weight_bytes
from vllm_ironwood.costs.work import Work
from vllm_ironwood.specs import DRAFT, Deployment, MatrixSpec, WeightSpec
from vllm_ironwood.specs.weights import EMBEDDING

LOGIT_PASSES = 4  # the sampler's, for a small top-k with no penalties
LOADING_TOKENS = 128  # in Ironwood's schedules, a matrix takes as long to enter the matrix unit as this many tokens


def layer_weights(deployment: Deployment) -> list[WeightSpec]:
    """Those of all layers, and the final norm."""
    return [weight for weight in deployment.weights if not weight.path.startswith(("vocabulary.", DRAFT, "vision."))]


def multiply_seconds(deployment: Deployment, weight: MatrixSpec) -> float:
    """One token by every matrix in a device's stack."""
    chip = deployment.chip
    peak = chip.fp8_flops_per_second if deployment.form_of(weight).takes_fp8 else chip.bf16_flops_per_second
    return 2 * math.prod(weight.stack + weight.sides) / peak


def dense_work(deployment: Deployment, weights: Iterable[WeightSpec], *, bucket: int) -> Work:
    """Of all but the routed experts. Nothing is multiplied by the few matrices that have a type of their own.

    Each counts the whole bucket. That overstates the router and the shared expert under DP x TP, where they get only
    the device's shard of it.
    """
    work = Work()
    for weight in weights:
        if isinstance(weight, MatrixSpec) and weight.local_experts:
            continue
        per_token = multiply_seconds(deployment, weight) if isinstance(weight, MatrixSpec) and not weight.dtype else 0
        reading = held_bytes(deployment, [weight]) / deployment.chip.hbm_bytes_per_second
        loading = max(reading, LOADING_TOKENS * per_token)  # only 4 bits widened to 16 wait for the matrix unit
        work += Work.of_operation("other weights", hbm=loading, matrix=bucket * per_token)
    return work


def adapter_work(deployment: Deployment, *, bucket: int) -> Work:
    """Every token is multiplied by every slot, so the adapters that a step really uses make no difference."""
    chip = deployment.chip
    work = Work()
    for array in adapter_arrays(deployment):
        multiplying = 2 * bucket * math.prod(array.shape) / chip.bf16_flops_per_second
        work += Work.of_operation("adapters", hbm=array.nbytes / chip.hbm_bytes_per_second, matrix=multiplying)
    return work


def head_work(deployment: Deployment, *, logit_passes: int) -> Work:
    """For one token of every request that could run. Each device has its part of the vocabulary."""
    chip = deployment.chip
    logits = deployment.total_seqs * deployment.padded_vocab / deployment.devices
    head_bytes = weight_bytes(deployment, under=EMBEDDING)  # the same size, and there even if the two are tied
    multiplying = 2 * logits * deployment.model.hidden / chip.bf16_flops_per_second
    head = Work.of_operation("logits", hbm=head_bytes / chip.hbm_bytes_per_second, matrix=multiplying)
    return head + Work.of_operation("logits", hbm=logit_passes * 4 * logits / chip.hbm_bytes_per_second)
