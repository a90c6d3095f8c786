"""tokamax's causal convolution and gated delta rule."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from tokamax.ops import tpu

from benchmarks.peer import LONGEST_DECODE
from benchmarks.schedule import Case

HEADS = (16, 64)  # of keys, and of values
HEAD_DIM = 128
TAPS = 4

Config = tpu.CausalConv1dGatedDeltaRuleConfig


def rivals(ours: Case) -> list[Case]:
    lengths, contexts, state_dtype = (ours.workload[key] for key in ("lengths", "contexts", "state_dtype"))
    # Its tuning for the 397B has 2 sequences or 64 tokens to a tile. 128 tokens overflow VMEM, and 32 pad less.
    prefills = sum(length > LONGEST_DECODE for length in lengths)
    mixed_tiles = [1] if prefills == 0 else [64] if prefills == 1 else [64, 32]
    # An idle decode kernel costs least with the smallest tile, and two sequences with drafts overflow VMEM.
    decode_tile = 2 if lengths[0] == 1 else 1
    configs = [Config(decode_tile_size=decode_tile, mixed_tile_size=tile) for tile in mixed_tiles]
    heads = ours.workload["heads"]
    return [gated_delta(lengths, contexts, state_dtype=state_dtype, config=config, heads=heads) for config in configs]


def gated_delta(
    lengths: Sequence[int], contexts: Sequence[int], *, state_dtype: Any, config: Config, heads: Any = HEADS
) -> Case:
    key_heads, value_heads = heads
    channels = (2 * key_heads + value_heads) * HEAD_DIM
    operation = tpu.CausalConv1dGatedDeltaRule(config=config, bypass_device_check=True)
    window = lengths[0] if lengths[0] <= LONGEST_DECODE else 1
    num_seqs = len(lengths)
    tokens = sum(lengths)
    decodes = list(lengths).count(window)
    state_slots = 1 + num_seqs * window  # it keeps a state for each draft

    def layer(qkv: Array, b: Array, a: Array, windows: Array, *rest: Any) -> tuple[Array, Array, Array]:
        # Kept in the shape that its kernel takes, so that XLA does not copy the windows into another layout and back.
        (new_windows, states), out = operation(
            *(qkv, b, a, windows[:, :, 0], *rest),
            n_kq=key_heads,
            n_v=value_heads,
            d_k=HEAD_DIM,
            d_v=HEAD_DIM,
            kernel_size=TAPS,
            num_spec_tokens=window - 1,
            read_offsets=jnp.zeros(num_seqs, jnp.int32),
            kernel_conv_weight_dtype=jnp.dtype(jnp.bfloat16),
        )
        return new_windows[:, :, None], states, out

    gates = ShapeDtypeStruct((tokens, value_heads), jnp.bfloat16)
    return Case(
        name="CausalConv1dGatedDeltaRule",
        work=str(config),
        function=layer,
        arguments=(
            ShapeDtypeStruct((tokens, channels), jnp.bfloat16),
            gates,
            gates,
            ShapeDtypeStruct((state_slots, TAPS - 1, 1, channels), jnp.float32),
            ShapeDtypeStruct((state_slots, value_heads, HEAD_DIM, HEAD_DIM), state_dtype),
            ShapeDtypeStruct((channels, 1, TAPS), jnp.bfloat16),
            None,
            ShapeDtypeStruct((value_heads,), jnp.float32),
            ShapeDtypeStruct((value_heads,), jnp.bfloat16),
            np.cumsum([0, *lengths], dtype=np.int32),
            np.arange(1, state_slots, window, dtype=np.int32),
            np.array([decodes, decodes, num_seqs], np.int32),
            np.add(lengths, contexts, dtype=np.int32),
        ),
        donate=(3, 4),
        floor_seconds=0,
    )
