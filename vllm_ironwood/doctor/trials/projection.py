"""The widest projection, in the format that has the fewest bits."""

from typing import Any

import numpy as np

from vllm_ironwood.doctor.noise import LAYER, Noise
from vllm_ironwood.doctor.trial import Trial, floor_seconds, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.formats import Form, Format
from vllm_ironwood.specs.quantization import is_expert


def kernel_form(deployment: Deployment) -> Form | None:
    """None if XLA makes all the projections."""
    forms = (deployment.form_of(weight) for weight in deployment.weights if not is_expert(weight.path))
    in_kernel = (form for form in forms if form.format is not Format.PLAIN and not form.takes_fp8)
    return min(in_kernel, key=lambda form: form.weight_bytes, default=None)


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise, inputs, outputs = Noise(), deployment.model.hidden, deployment.shard.delta_net.qkv_width
    form = kernel_form(deployment)
    assert form
    x = noise.normal(workload.bucket, inputs, dtype=deployment.dtype)
    return Trial(
        call=_call,
        inputs={"matrix": noise.matrix(form, inputs, outputs), "x": x, "layer": np.int32(LAYER)},
        limit=roundings(2, deployment.dtype),  # each side rounds its result
        floor_seconds=floor_seconds(
            deployment.chip,
            hbm_bytes=inputs * outputs * form.weight_bytes + len(x) * (inputs + outputs) * x.itemsize,
            flops=2 * len(x) * inputs * outputs,
        ),
    )


def _call(kernels: Kernels, cache: None, **inputs: Any) -> tuple:
    return kernels.project(**inputs), cache
