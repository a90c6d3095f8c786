"""Paged attention, over pages that lie scattered in a pool just large enough."""

import jax
import numpy as np

from vllm_ironwood.costs.attention import key_bytes, visible_pairs
from vllm_ironwood.doctor.noise import LAYER, Noise, stacked
from vllm_ironwood.doctor.trial import Trial, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels import PagedCache
from vllm_ironwood.kernels.attention.turboquant import SPACING, VECTORS, rotations
from vllm_ironwood.kernels.matrix import FP8
from vllm_ironwood.specs import FP8_BITS, Deployment, Stage

NEAR_A_TIE = 1e-5
QUERY_SCALE = 16  # queries this large have scores past 44, for which prefill has to fall back on a running maximum


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise = Noise()
    spec = deployment.shard.attention
    batch = workload.batch()
    q, k, v = (
        noise.tokens(workload, heads * spec.head_dim, dtype=deployment.dtype)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
    )
    for seq in range(workload.decodes + 1, workload.num_seqs, 2):
        q[batch.starts[seq] : batch.starts[seq + 1]] *= QUERY_SCALE
    pages, page_table = _pages(noise, deployment, workload)
    # The kernel's weights, and each side's result. With a codec its keys and values too, and each side's rotations.
    limit = roundings(3, deployment.dtype)
    if codec := pages.codec:
        limit = roundings(9, "bfloat16" if codec.qjl else deployment.dtype)  # a residual near 0 may take either sign
        for stage, vectors in ((codec.keys, k), (codec.values, v)):
            _avoid_ties(stage, vectors[: workload.tokens].reshape(-1, spec.head_dim))

    token_bytes = 2 * q[0].nbytes + k[0].nbytes + v[0].nbytes + key_bytes(deployment.paged)
    return Trial(
        cache=jax.tree.map(stacked, pages),
        inputs={"q": q, "k": k, "v": v, "page_table": page_table, "layer": np.int32(LAYER), "batch": batch},
        limit=limit,
        hbm_bytes=sum(workload.contexts) * key_bytes(deployment.paged) + workload.tokens * token_bytes,
        flops=4 * q.shape[1] * sum(map(visible_pairs, workload.contexts, workload.lengths)),
    )


def _avoid_ties(stage: Stage, vectors: np.ndarray) -> None:
    """Overwrite each vector to which the order of a sum could give another code."""
    rotation = rotations(vectors.shape[1])[VECTORS].astype(vectors.dtype)
    rotated = vectors.astype(np.float32) @ rotation.astype(np.float32).T
    unit = rotated / np.sqrt(np.mean(rotated**2, axis=1, keepdims=True))
    low, high = (
        near.astype(FP8).view(np.uint8) if stage.bits == FP8_BITS else near // SPACING[stage.bits]
        for near in (unit - NEAR_A_TIE, unit + NEAR_A_TIE)
    )
    is_tied = (low != high).any(axis=1)
    vectors[is_tied] = np.resize(vectors[~is_tied], vectors[is_tied].shape)


def _pages(noise: Noise, deployment: Deployment, workload: Workload) -> tuple[PagedCache, np.ndarray]:
    """One layer's pool, and the page table. Unused entries name page 0, which no sequence owns."""
    layout = deployment.paged
    counts = -(-np.add(workload.contexts, workload.lengths) // layout.page_tokens)
    shapes = [spec.shape[1:] for spec in layout.arrays(1 + counts.sum()).values()]
    if layout.codec:
        scales = noise.rng.uniform(0.1, 0.3, shapes[1]).astype(np.float32)
        pages = PagedCache(noise.rng.integers(256, size=shapes[0], dtype=np.uint8), scales, layout.codec)
        if layout.codec.key_bits == FP8_BITS:  # some bytes would be NaN
            keys = pages.pages[:, :FP8_BITS]
            keys[...] = noise.normal(*keys.shape, dtype=FP8).view(np.uint8)
    else:
        pages = PagedCache(noise.normal(*shapes[0], dtype=layout.dtype))
    by_token = np.moveaxis(pages.arrays[-1], pages.token_axis, 1)  # a view of the floats
    by_token[0] = np.nan
    page_table = np.zeros((1 + workload.num_seqs, deployment.page_table_columns), np.int32)
    owned = np.split(1 + noise.rng.permutation(counts.sum()), counts.cumsum()[:-1])
    for seq, (context, page_ids) in enumerate(zip(workload.contexts, owned, strict=True)):
        page_table[1 + seq, : len(page_ids)] = page_ids
        for column, page in enumerate(page_ids):
            by_token[page, max(context - column * layout.page_tokens, 0) :] = np.nan
    return pages, page_table
