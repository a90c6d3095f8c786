"""When a sequence's recurrent state is written, and to which slot.

The devices apply `state_access` in every step. With drafts or async scheduling the host does not know a sequence's
position, so it sends standing orders, and relies on the two consequences of the rule that follow it here.
"""

from types import ModuleType
from typing import Any, NamedTuple

from vllm_ironwood.kernels import NULL_STATE_SLOT, StateSlots


class StateOrder(NamedTuple):
    """A request's slots, until its next order. On the devices each field is an array, by sequence."""

    own_slot: Any
    first_slot: Any = NULL_STATE_SLOT  # holds the state that the request starts from; it counts for one step
    checkpoint_slot: Any = NULL_STATE_SLOT  # gets the state at `checkpoint_at`. The null slot discards it
    checkpoint_at: Any = 0  # in a prompt, a chunk must end there


class LastWrite(NamedTuple):
    slot: Any
    position: Any


def state_access(
    xp: ModuleType,
    order: StateOrder,
    last: LastWrite,
    *,
    context: Any,
    tokens: Any,
    is_prefill: Any,
    decode_tokens: int,
    replay_tokens: int,
) -> StateSlots:
    """What each sequence reads and writes in a step of `tokens` after `context`. `xp` is `jax.numpy` or `numpy`.

    A prefill writes after every chunk. A decode writes at a checkpoint, or when its replay buffer is nearly full, and
    never past its first token. So no draft enters a slot, and rejecting one takes only a shorter context.
    """
    read = xp.where(order.first_slot == NULL_STATE_SLOT, last.slot, order.first_slot)
    stored = xp.where(is_prefill, context, last.position)
    certain = context + xp.where(is_prefill, tokens, 1)
    reaches_checkpoint = (stored < order.checkpoint_at) & (order.checkpoint_at <= certain)
    next_step_could_overflow = context + 2 * decode_tokens > stored + replay_tokens
    cases = [reaches_checkpoint, is_prefill | next_step_could_overflow]
    write = xp.select(cases, [order.checkpoint_slot, order.own_slot], NULL_STATE_SLOT)
    write_at = xp.select(cases, [order.checkpoint_at, certain], stored)
    return StateSlots(read=read, stored=stored, write=write, write_at=write_at)


def has_written(position: int, *, confirmed: int, decode_tokens: int) -> bool:
    """Whether a decode that has `confirmed` tokens must have written its checkpoint at `position`."""
    earliest_context = confirmed - decode_tokens  # of its last step
    return earliest_context + 1 >= position


def has_left(position: int, *, confirmed: int, replay_tokens: int) -> bool:
    """Whether it must have written a later state too, so that no step will read the checkpoint again."""
    return confirmed > position + replay_tokens
