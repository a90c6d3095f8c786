"""The last device's experts, on the messages of all devices. Routing is uniform."""

from dataclasses import replace
from typing import Any

import numpy as np

from vllm_ironwood.costs.experts import ExpertShapes, pick_tiles
from vllm_ironwood.doctor.noise import FP8, FP8_SPREAD, LAYER, Noise, padded
from vllm_ironwood.doctor.trial import Trial, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels import ExpertWeights
from vllm_ironwood.kernels.experts.tokens import RoutedTokens
from vllm_ironwood.specs import EXPERTS, ITEM_BYTES, LANES, Deployment


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise = Noise()
    hidden = deployment.model.hidden
    spec = deployment.model.experts
    assert spec
    local = spec.count // deployment.devices
    first = spec.count - local
    sides = (hidden, spec.width), (hidden, spec.width), (spec.width, hidden)
    weights = ExpertWeights(*(noise.matrix(deployment.form(EXPERTS[0]), local, *side) for side in sides))
    real_tokens, bucket = workload.micro_batch(deployment)
    expert_ids = noise.uniform(deployment.devices, real_tokens, spec.count).argsort()[..., : spec.top_k]
    messages = [_message(noise, deployment, bucket, ids) for ids in expert_ids.astype(np.int32)]
    words: Any = np.concatenate([message.words for message in messages])
    tokens = replace(messages[0], words=words)

    picks = expert_ids[expert_ids >= first]
    expert_size = 3 * hidden * spec.width
    weight_bytes = len(np.unique(picks)) * expert_size * weights.gate.weight_bytes
    return Trial(
        inputs={"weights": weights, "tokens": tokens, "first_expert": np.int32(first), "layer": np.int32(LAYER)},
        # Both sides round the intermediate, and may fall either way at a tie. Each also rounds its result, and
        # the kernel rounds the rows that it sends to the SparseCores.
        limit=roundings(1, "float8_e4m3fn") if deployment.fp8_activations else roundings(4, deployment.dtype),
        hbm_bytes=weight_bytes + tokens.count * hidden * tokens.dtype.itemsize,
        flops=2 * len(picks) * expert_size,
        fp8=deployment.fp8_activations,
    )


def kernel_variant(deployment: Deployment, workload: Workload) -> tuple[int, int, bool]:
    """What decides the kernel's code in this trial: a tile's rows, a sweep's columns, and whether SparseCores sum."""
    model = deployment.model
    assert model.experts
    shapes = ExpertShapes(
        tokens=deployment.devices * workload.micro_batch(deployment)[1],
        top_k=model.experts.top_k,
        experts=model.experts.count,
        local_experts=model.experts.count // deployment.devices,
        hidden=model.hidden,
        width=model.experts.width,
        weight_bytes=deployment.form(EXPERTS[0]).weight_bytes,
        activation_bytes=1 if deployment.fp8_activations else ITEM_BYTES[deployment.dtype],
        sum_bytes=ITEM_BYTES[deployment.dtype],
    )
    tiles = pick_tiles(shapes, deployment.chip)
    return tiles.rows, tiles.columns, tiles.on_sparse_cores


def _message(noise: Noise, deployment: Deployment, bucket: int, expert_ids: np.ndarray) -> RoutedTokens:
    count, top_k = expert_ids.shape
    if deployment.fp8_activations:
        values = noise.normal(count, deployment.model.hidden, dtype=FP8, scale=FP8_SPREAD)
        scales = noise.uniform(count, 1, low=0.5, high=1.5) / FP8_SPREAD
    else:
        values = noise.normal(count, deployment.model.hidden, dtype=deployment.dtype)
        scales = np.ones((count, 1), np.float32)
    return pack_message(
        padded(values, bucket),
        expert_ids=padded(expert_ids, bucket, -1),
        routing_weights=padded(noise.rng.dirichlet(np.ones(top_k), count).astype(np.float32), bucket),
        scales=padded(scales, bucket),
        dtype=deployment.dtype,
    )


def pack_message(
    values: np.ndarray, *, expert_ids: np.ndarray, routing_weights: np.ndarray, scales: np.ndarray, dtype: str
) -> RoutedTokens:
    """As `pack_tokens`, for values that are already rounded, and without a device."""
    tokens, hidden = values.shape
    per_word = 4 // values.itemsize
    blocks = np.pad(values, [(0, 0), (0, -hidden % (per_word * LANES))]).reshape(tokens, -1, per_word, LANES)
    parts = blocks.swapaxes(2, 3), expert_ids.T, routing_weights.T, scales
    words: Any = np.concatenate([part.ravel().view(np.uint32) for part in parts])
    message = RoutedTokens(words, tokens, hidden, expert_ids.shape[1], np.dtype(dtype), values.dtype == FP8)
    words = np.pad(words, (0, message.message_lines * LANES - len(words))).reshape(-1, LANES)
    return replace(message, words=words)
