"""The widest projection, in the format that has the fewest bits."""

import numpy as np

from vllm_ironwood.doctor.noise import LAYER, Noise
from vllm_ironwood.doctor.trial import Trial, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.specs import Deployment, Form, Format, is_expert


def kernel_form(deployment: Deployment) -> Form | None:
    """None if XLA makes all the projections."""
    forms = (deployment.form_of(weight) for weight in deployment.weights if not is_expert(weight.path))
    in_kernel = (form for form in forms if form.format is not Format.PLAIN and not form.takes_fp8)
    return min(in_kernel, key=lambda form: form.weight_bytes, default=None)


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise = Noise()
    inputs = deployment.model.hidden
    outputs = deployment.shard.delta_net.conv_channels
    form = kernel_form(deployment)
    assert form
    x = noise.normal(workload.bucket, inputs, dtype=deployment.dtype)
    return Trial(
        inputs={"matrix": noise.matrix(form, inputs, outputs), "x": x, "layer": np.int32(LAYER)},
        limit=roundings(2, deployment.dtype),  # each side rounds its result
        hbm_bytes=inputs * outputs * form.weight_bytes + len(x) * (inputs + outputs) * x.itemsize,
        flops=2 * len(x) * inputs * outputs,
    )
