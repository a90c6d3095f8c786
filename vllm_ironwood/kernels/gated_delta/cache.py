"""What a sequence keeps between steps: a state in a state slot, and the tokens since then in a replay buffer."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.specs import RecurrentLayout, folded_shape

NULL_STATE_SLOT = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrentCache:
    """`RecurrentLayout` gives the shapes. A replay buffer is a ring: position p is at index p % replay_tokens."""

    states: Array  # [layers, state_slots, value_heads, key_dim, value_dim]
    conv: Array  # [layers, state_slots, taps - 1, *folded]: the convolution's last inputs, oldest first
    replay_updates: Array  # f32[layers, max_num_seqs, replay_tokens, *folded]: see the reference's `pack_updates`
    replay_conv: Array  # [layers, max_num_seqs, replay_tokens, *folded]: the convolution's inputs

    @classmethod
    def zeros(cls, layout: RecurrentLayout, *, state_slots: int, max_num_seqs: int) -> "RecurrentCache":
        """One device's cache. `state_slots` counts the null slot, which holds no state."""
        arrays = layout.state_slot_arrays(state_slots) | layout.request_arrays(max_num_seqs)
        return cls(**{name: jnp.zeros(spec.shape, spec.dtype) for name, spec in arrays.items()})

    def layout(self, channels: int) -> RecurrentLayout:
        """The layout that the arrays were made from. Folding hides the convolution's width, so it has to be given."""
        layers, _, value_heads, key_dim, value_dim = self.states.shape
        return RecurrentLayout(
            layers=layers,
            key_heads=(channels - value_heads * value_dim) // (2 * key_dim),
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_taps=self.conv.shape[2] + 1,
            replay_tokens=self.replay_updates.shape[2],
            state_dtype=self.states.dtype.name,
            conv_dtype=self.conv.dtype.name,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateSlots:
    """Where each sequence's state comes from and goes to. No sequence may read a slot that another one writes.

    A prefill has stored == context, and always writes, at context + length. A decode has
    stored <= write_at <= context + length <= stored + replay_tokens, and its replay buffer starts at `stored`.
    """

    read: Array  # i32[seqs]
    stored: Array  # i32[seqs]: tokens in the state of slot `read`; with 0 the state is zeros, whatever the slot holds
    write: Array  # i32[seqs]: may equal `read`; NULL_STATE_SLOT for no write
    write_at: Array  # i32[seqs]: tokens in the state that is written


def fold(x: Any, xp: ModuleType = jnp) -> Any:
    """[..., width] as whole tiles [..., rows, 128], filled up with zeros. `xp` may be NumPy."""
    *lead, width = x.shape
    shape = folded_shape(width)
    return xp.pad(x, [(0, 0)] * len(lead) + [(0, math.prod(shape) - width)]).reshape(*lead, *shape)


def unfold(x: Array, width: int) -> Array:
    """The inverse of `fold`."""
    return x.reshape(*x.shape[:-2], -1)[..., :width]
