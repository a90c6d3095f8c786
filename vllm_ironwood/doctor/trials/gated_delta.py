"""The gated delta rule, with replay buffers filled to every extent and states written as in serving."""

from dataclasses import replace
from typing import Any

import numpy as np

from vllm_ironwood.costs.gated_delta import token_bytes
from vllm_ironwood.doctor.noise import LAYER, Noise, nans, padded, stacked
from vllm_ironwood.doctor.trial import Trial, floor_seconds, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, RecurrentCache, StateSlots
from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout, folded_shape


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise, layout = Noise(), replace(deployment.recurrent, layers=1)
    slots = _slots(layout, workload)
    inputs = {
        "qkv": noise.tokens(workload, layout.conv_channels, dtype=layout.conv_dtype),
        "conv_weight": noise.normal(layout.conv_taps, layout.conv_channels, dtype=np.float32, scale=0.5),
        "log_decay": padded(_log_decays(noise, layout, workload.tokens), workload.bucket),
        "beta": padded(noise.uniform(workload.tokens, layout.value_heads), workload.bucket),
        "layer": np.int32(LAYER),
        "batch": workload.batch(),
        "slots": slots,
    }
    states_moved = int(np.count_nonzero(slots.stored) + np.count_nonzero(slots.write))
    return Trial(
        call=_call,
        cache=_cache(noise, layout, workload, slots),
        inputs=inputs,
        # Prefill rounds the operands of a chain of products, and each side rounds its result.
        limit=roundings(6, layout.conv_dtype, layout.state_dtype),
        floor_seconds=floor_seconds(
            deployment.chip,
            hbm_bytes=states_moved * layout.state_slot_arrays(1)["states"].nbytes + workload.tokens * token_bytes(layout),
            # A token reads its state twice and adds to it once.
            flops=6 * workload.tokens * layout.value_heads * layout.key_dim * layout.value_dim,
        ),
    )


def _call(kernels: Kernels, cache: RecurrentCache, **inputs: Any) -> tuple:
    return kernels.gated_delta(cache, **inputs)


def _slots(layout: RecurrentLayout, workload: Workload) -> StateSlots:
    """The first decode row fills its replay buffer, and so writes its state. Slots run against the order of seats."""
    rows, contexts = np.arange(workload.rows), np.array(workload.contexts)
    is_decode, ends, slots = rows < workload.decodes, contexts + workload.lengths, workload.rows - rows
    waiting = np.minimum((-1 - 3 * rows) % layout.replay_tokens, layout.replay_tokens - np.array(workload.lengths))
    stored = contexts - is_decode * np.minimum(waiting, contexts)
    writes = ~is_decode | (ends - stored == layout.replay_tokens)
    columns: tuple = slots, stored, np.where(writes, slots, NULL_STATE_SLOT), np.where(writes, ends, stored)
    return StateSlots(*(workload.column(column) for column in columns))  # type: ignore[arg-type]


def _cache(noise: Noise, layout: RecurrentLayout, workload: Workload, slots: StateSlots) -> RecurrentCache:
    """Only the slots that hold tokens, and the replay entries that are waiting, are numbers."""
    size, ring = 1 + workload.rows, layout.replay_tokens
    states = nans(size, layout.value_heads, layout.key_dim, layout.value_dim, dtype=layout.state_dtype)
    conv = nans(size, layout.conv_taps - 1, layout.conv_channels, dtype=layout.conv_dtype)
    updates = nans(size, ring, layout.update_width, dtype=np.float32)
    replay_conv = nans(size, ring, layout.conv_channels, dtype=layout.conv_dtype)
    used, small = slots.read[slots.stored > 0], layout.key_dim**-0.5
    states[used] = noise.normal(len(used), *states.shape[1:], dtype=states.dtype, scale=small)
    conv[used] = noise.normal(len(used), *conv.shape[1:], dtype=conv.dtype)
    for row in range(workload.decodes):
        waiting = np.arange(int(slots.stored[row]), workload.contexts[row]) % ring
        updates[1 + row, waiting] = noise.normal(len(waiting), layout.update_width, dtype=np.float32, scale=small)
        updates[1 + row, waiting, -layout.value_heads :] = _log_decays(noise, layout, len(waiting))
        replay_conv[1 + row, waiting] = noise.normal(len(waiting), layout.conv_channels, dtype=conv.dtype)
    return RecurrentCache(stacked(states), *(stacked(_fold(array)) for array in (conv, updates, replay_conv)))


def _log_decays(noise: Noise, layout: RecurrentLayout, tokens: int) -> np.ndarray:
    """The first head remembers about a hundred tokens, and the last about one."""
    rates = np.geomspace(0.02, 2, layout.value_heads, dtype=np.float32)
    return -rates * noise.uniform(tokens, layout.value_heads)


def _fold(x: np.ndarray) -> np.ndarray:
    """As `cache.fold`, without a device."""
    shape = folded_shape(x.shape[-1])
    return np.pad(x, [(0, 0), (0, 0), (0, shape[0] * shape[1] - x.shape[-1])]).reshape(*x.shape[:-1], *shape)
