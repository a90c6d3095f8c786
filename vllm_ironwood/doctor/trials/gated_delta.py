"""The gated delta rule, with replay buffers filled to every extent and states written as in serving."""

from dataclasses import replace

import numpy as np

from vllm_ironwood.costs.gated_delta import token_bytes
from vllm_ironwood.doctor.noise import LAYER, Noise, nans, padded, stacked
from vllm_ironwood.doctor.trial import Trial, roundings
from vllm_ironwood.doctor.workload import Workload
from vllm_ironwood.kernels import NULL_STATE_SLOT, RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.cache import fold
from vllm_ironwood.specs import Deployment, RecurrentLayout


def trial(deployment: Deployment, workload: Workload) -> Trial:
    noise = Noise()
    layout = replace(deployment.recurrent, layers=1)
    state_slots = _state_slots(layout, workload)
    inputs = {
        "qkv": noise.tokens(workload, layout.conv_channels, dtype=layout.conv_dtype),
        "conv_weight": noise.normal(layout.conv_taps, layout.conv_channels, dtype=np.float32, scale=0.5),
        "log_decay": padded(_log_decays(noise, layout, workload.tokens), workload.bucket),
        "beta": padded(noise.uniform(workload.tokens, layout.value_heads), workload.bucket),
        "layer": np.int32(LAYER),
        "batch": workload.batch(),
        "slots": state_slots,
    }
    states_moved = int(np.count_nonzero(state_slots.stored) + np.count_nonzero(state_slots.write))
    return Trial(
        cache=_cache(noise, layout, workload, state_slots),
        inputs=inputs,
        # Prefill rounds the operands of a chain of products, and each side rounds its result.
        limit=roundings(6, layout.conv_dtype, layout.state_dtype),
        hbm_bytes=states_moved * layout.state_slot_arrays(1)["states"].nbytes + workload.tokens * token_bytes(layout),
        # A token reads its state twice and adds to it once.
        flops=6 * workload.tokens * layout.value_heads * layout.key_dim * layout.value_dim,
    )


def _state_slots(layout: RecurrentLayout, workload: Workload) -> StateSlots:
    """The first decode fills its replay buffer, and so writes its state. State slots fall as request indices rise."""
    seqs = np.arange(workload.num_seqs)
    contexts = np.array(workload.contexts)
    ends = contexts + workload.lengths
    is_decode = seqs < workload.decodes
    waiting = np.minimum((-1 - 3 * seqs) % layout.replay_tokens, layout.replay_tokens - np.array(workload.lengths))
    stored = contexts - is_decode * np.minimum(waiting, contexts)
    writes = ~is_decode | (ends - stored == layout.replay_tokens)
    read = workload.num_seqs - seqs
    columns: tuple = read, stored, np.where(writes, read, NULL_STATE_SLOT), np.where(writes, ends, stored)
    return StateSlots(*map(workload.per_seq, columns))  # type: ignore[arg-type]


def _cache(noise: Noise, layout: RecurrentLayout, workload: Workload, state_slots: StateSlots) -> RecurrentCache:
    """Only the state slots that hold tokens, and the replay entries that are waiting, are numbers."""
    size = 1 + workload.num_seqs
    ring = layout.replay_tokens
    states = nans(size, layout.value_heads, layout.key_dim, layout.value_dim, dtype=layout.state_dtype)
    conv = nans(size, layout.conv_taps - 1, layout.conv_channels, dtype=layout.conv_dtype)
    updates = nans(size, ring, layout.update_width, dtype=np.float32)
    replay_conv = nans(size, ring, layout.conv_channels, dtype=layout.conv_dtype)
    used = state_slots.read[state_slots.stored > 0]
    small = layout.key_dim**-0.5
    states[used] = noise.normal(len(used), *states.shape[1:], dtype=states.dtype, scale=small)
    conv[used] = noise.normal(len(used), *conv.shape[1:], dtype=conv.dtype)
    for seq in range(workload.decodes):
        waiting = np.arange(int(state_slots.stored[seq]), workload.contexts[seq]) % ring
        updates[1 + seq, waiting] = noise.normal(len(waiting), layout.update_width, dtype=np.float32, scale=small)
        updates[1 + seq, waiting, -layout.value_heads :] = _log_decays(noise, layout, len(waiting))
        replay_conv[1 + seq, waiting] = noise.normal(len(waiting), layout.conv_channels, dtype=conv.dtype)
    return RecurrentCache(stacked(states), *(stacked(fold(array, np)) for array in (conv, updates, replay_conv)))


def _log_decays(noise: Noise, layout: RecurrentLayout, tokens: int) -> np.ndarray:
    """The first head remembers about a hundred tokens, and the last about one."""
    rates = np.geomspace(0.02, 2, layout.value_heads, dtype=np.float32)
    return -rates * noise.uniform(tokens, layout.value_heads)
