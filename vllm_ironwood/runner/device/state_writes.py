"""Applies the state cache's write rule to one rank's sequences, and keeps each request's last write."""

import jax.numpy as jnp
from jax import lax

from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, StateSlots
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.runner.batch import Batch
from vllm_ironwood.state_cache.writes import LastWrite, StateOrder, state_access


def plan_state_slots(
    last_writes: LastWrite, batch: Batch, seqs: RaggedBatch, *, replay_tokens: int
) -> tuple[StateSlots, LastWrite]:
    """`last_writes` has arrays by request index, and is returned as it is after the step."""
    seq = jnp.arange(len(seqs.req_indices))
    access = state_access(
        jnp,
        StateOrder(*batch.state_orders[:, lax.axis_index("dp")]),
        LastWrite(*(array[seqs.req_indices] for array in last_writes)),
        context=seqs.context,
        tokens=jnp.diff(seqs.starts),
        is_prefill=seq >= seqs.num_decodes,
        decode_tokens=seqs.decode_tokens,
        replay_tokens=replay_tokens,
    )
    writers = jnp.where((seq < seqs.num_seqs) & (access.write != NULL_STATE_SLOT), seqs.req_indices, len(seq))
    slot = last_writes.slot.at[writers].set(access.write, mode="drop")
    position = last_writes.position.at[writers].set(access.write_at, mode="drop")
    return access, LastWrite(slot, position)
