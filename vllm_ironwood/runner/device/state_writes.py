"""Which state slot each row reads, and whether and where it writes one.

A decode leaves its state unwritten until its replay buffer is nearly full. Only a row's first token is sure to stand,
so no draft ever enters a slot, and taking one back needs no more than a smaller context at the next step.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT, StateSlots
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.runner.batch import Batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LastWrites:
    """Where each of a rank's seats last wrote its state."""

    slot: Array  # i32[seats]
    stored: Array  # i32[seats]: the tokens that this state covers


def plan_slots(
    cursors: LastWrites, batch: Batch, rows: RaggedBatch, *, replay_tokens: int
) -> tuple[StateSlots, LastWrites]:
    rank, index = lax.axis_index("dp"), jnp.arange(len(rows.req_indices))
    is_prefill, first_slot, snapshot_at = index >= rows.num_decodes, batch.first_slots[rank], batch.snapshot_at[rank]
    read = jnp.where(first_slot == NULL_STATE_SLOT, cursors.slot[rows.req_indices], first_slot)
    stored = jnp.where(is_prefill, rows.context, cursors.stored[rows.req_indices])
    sure = rows.context + jnp.where(is_prefill, jnp.diff(rows.starts), 1)

    snapshots = (stored < snapshot_at) & (snapshot_at <= sure)
    could_overflow = rows.context + 2 * rows.decode_tokens > stored + replay_tokens  # in the next step
    choices = [snapshots, is_prefill | could_overflow]
    write = jnp.select(choices, [batch.snapshot_slots[rank], batch.own_slots[rank]], NULL_STATE_SLOT)
    write_at = jnp.select(choices, [snapshot_at, sure], stored)

    writers = jnp.where((index < rows.num_seqs) & (write != NULL_STATE_SLOT), rows.req_indices, len(index))
    moved = LastWrites(
        *(old.at[writers].set(new, mode="drop") for old, new in [(cursors.slot, write), (cursors.stored, write_at)])
    )
    return StateSlots(read=read, stored=stored, write=write, write_at=write_at), moved
