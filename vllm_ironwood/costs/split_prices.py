"""What context-parallel prefill adds around the kernels. Every device runs all of it, whichever groups have a chunk."""

import math
from dataclasses import replace

from vllm_ironwood.costs.attention import key_bytes
from vllm_ironwood.costs.link_prices import LinkPrices
from vllm_ironwood.costs.split import LENT_TOKENS
from vllm_ironwood.costs.work import Work
from vllm_ironwood.specs import ITEM_BYTES, Deployment

# XLA's work, in passes over an array in HBM. They are estimates: no compiler has counted them.
QKV_PASSES = 2
OUTPUT_PASSES = 5
STATE_PASSES = 12
QUERY_PASSES = 4
PAGE_PASSES = 4


def shared_keys(end: float) -> int:
    """How many keys a group shares for a chunk that ends at token `end` of its prompt."""
    return math.ceil(end / LENT_TOKENS) * LENT_TOKENS


def split_work(deployment: Deployment, links: LinkPrices, *, bucket: int, keys: int) -> Work:
    work = deployment.recurrent.layers * _gated_delta_layer(deployment, links, bucket=bucket)
    work += deployment.model.attention_layers * _attention_layer(deployment, links, bucket=bucket, keys=keys)
    if deployment.drafts:
        work += _gather_new_keys(deployment, links, bucket=bucket)
    return work


def _gated_delta_layer(deployment: Deployment, links: LinkPrices, *, bucket: int) -> Work:
    """Each slice's effect on the state, which is two matrices, goes out by heads, and its starting state comes back."""
    group = deployment.split_ranks
    layout = deployment.recurrent
    item_bytes = ITEM_BYTES[deployment.dtype]
    state_bytes = replace(layout, layers=1, state_dtype="float32").state_slot_arrays(1)["states"].nbytes
    token_bytes = (QKV_PASSES * layout.conv_channels + OUTPUT_PASSES * layout.value_width) * item_bytes
    copying = (bucket * token_bytes + STATE_PASSES * state_bytes) / deployment.chip.hbm_bytes_per_second
    effects = links.all_to_all(group, 2 * state_bytes)
    states = links.all_to_all(group, state_bytes)
    conv = links.gather(group, (layout.conv_taps - 1) * layout.conv_channels * item_bytes)
    return Work({"recurrent states": copying}) + effects + states + conv


def _attention_layer(deployment: Deployment, links: LinkPrices, *, bucket: int, keys: int) -> Work:
    spec = deployment.shard.attention
    page_bytes = keys * key_bytes(deployment.paged)
    query_bytes = bucket * spec.heads * spec.head_dim * ITEM_BYTES[deployment.dtype]
    copying = (PAGE_PASSES * page_bytes + QUERY_PASSES * query_bytes) / deployment.chip.hbm_bytes_per_second
    sharing = links.all_reduce(deployment.split_ranks, page_bytes)
    return Work({"pages": copying}) + sharing + _gather_new_keys(deployment, links, bucket=bucket)


def _gather_new_keys(deployment: Deployment, links: LinkPrices, *, bucket: int) -> Work:
    spec = deployment.shard.attention
    shard_bytes = 2 * bucket * spec.kv_heads * spec.head_dim * ITEM_BYTES[deployment.dtype]
    return links.gather(deployment.split_ranks, shard_bytes)
