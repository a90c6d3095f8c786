"""What a reference holds in HBM that its kernel keeps in VMEM. Bytes are for one device, and are upper estimates."""

import math

from vllm_ironwood.costs.vision import VISION_QUERIES
from vllm_ironwood.specs import Deployment, Format, MatrixSpec, Operation, is_expert

FLOAT32_BYTES = 4
SCORE_COPIES = 3  # the scores, their exponentials and the weights
DECODING_COPIES = 3  # of a matrix: its widened values, its scales spread over it, and their product
STATE_COPIES = 4  # as stored, as replayed, and before and after a token


def reference_step_bytes(deployment: Deployment) -> int:
    """One operation runs at a time. The all-to-all's reference never serves, and an all-reduce has few tokens."""
    model = deployment.shard
    all_tokens = deployment.ranks * deployment.max_tokens if model.experts else deployment.max_tokens
    expert = 3 * model.hidden * model.experts.width if model.experts else 0
    state = deployment.recurrent.key_dim * deployment.recurrent.value_width
    numbers: dict[Operation, int] = {
        "project": DECODING_COPIES * _largest_decoded_matrix(deployment),
        "gated_delta": STATE_COPIES * state,
        "paged_attention": 2 * deployment.max_tokens * model.attention.heads * model.attention.head_dim,
        "routed_experts": expert and DECODING_COPIES * expert + all_tokens * model.hidden,
        "reduce_scatter": 2 * all_tokens * model.hidden,
    }
    in_use = (count for operation, count in numbers.items() if not deployment.uses_kernel(operation))
    return FLOAT32_BYTES * max(in_use, default=0)


def reference_encoding_bytes(deployment: Deployment) -> int:
    """Some queries' scores against every patch, and the keys and values in float32."""
    if not deployment.model.vision or deployment.uses_kernel("vision_attention"):
        return 0
    for_each_patch = SCORE_COPIES * deployment.model.vision.heads * VISION_QUERIES + 2 * deployment.model.vision.hidden
    return FLOAT32_BYTES * deployment.patch_buckets[-1] * for_each_patch


def _largest_decoded_matrix(deployment: Deployment) -> int:
    sizes = [0]
    for weight in deployment.weights:
        if isinstance(weight, MatrixSpec) and not is_expert(weight.path):
            form = deployment.form_of(weight)
            if form.format is not Format.PLAIN and not form.takes_fp8:
                sizes.append(math.prod(weight.sides))
    return max(sizes)
