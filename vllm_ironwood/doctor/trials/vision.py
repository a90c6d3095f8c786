"""Vision attention, over frames that start and end inside tiles, one that fills whole tiles, and padding."""

import numpy as np

from vllm_ironwood.doctor.noise import Noise, padded
from vllm_ironwood.doctor.trial import Trial, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.specs import LANES, Deployment, round_up


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise = Noise()
    assert deployment.model.vision
    patches = round_up(min(4 * workload.bucket, 4096), LANES)
    sizes = np.array([4, patches // 16 + 4, patches * 3 // 4, patches // 16])
    ends = np.repeat(sizes.cumsum(), sizes).astype(np.int32)
    starts = ends - np.repeat(sizes, sizes).astype(np.int32)
    shape = len(ends), deployment.model.vision.heads, deployment.model.vision.head_dim
    q, k, v = (padded(noise.normal(*shape, dtype=deployment.dtype), patches) for _ in "qkv")
    return Trial(
        inputs={"q": q, "k": k, "v": v, "starts": padded(starts, patches, 0), "ends": padded(ends, patches, 0)},
        limit=roundings(4, deployment.dtype),  # the kernel's scaled queries and weights, and each side's result
        hbm_bytes=4 * q.nbytes,
        flops=4 * deployment.model.vision.hidden * (sizes**2).sum(),
    )
