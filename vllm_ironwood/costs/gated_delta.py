"""Tiles and traffic of the gated delta kernels. Bytes are for one layer on one device."""

from dataclasses import replace

from vllm_ironwood.specs import ITEM_BYTES, LANES, MIB, Chip, RecurrentLayout

# One head's token-by-token matrix is then as wide as a vector register.
CHUNK_TOKENS = 128
# A packed bfloat16 register's rows. Chunks start on a multiple of this, as do token buckets.
TILE_TOKENS = 16
# One sequence is computed while the next two arrive and the last one leaves.
DECODE_BUFFERS = 4
# A token's log decays and betas, each filled up to a row of lanes.
GATE_BYTES = 2 * LANES * ITEM_BYTES["float32"]
# Room in VMEM for the values that the compiler spills from registers.
SPILL_BYTES = 16 * MIB
VMEM_REMEDY = "pass qkv in bfloat16"


def key_heads_per_group(layout: RecurrentLayout) -> int:
    """How many key heads a prefill chunk works on side by side, to fill the matrix unit's latency."""
    # A float32 product takes six passes, so fewer heads fill the same time.
    value_heads = 4 if layout.conv_dtype == "float32" else 16
    most = max(1, value_heads // layout.head_ratio)
    return max(count for count in range(1, most + 1) if layout.key_heads % count == 0)


def vmem_limit_bytes(buffer_bytes: int, chip: Chip) -> int:
    needed = buffer_bytes + SPILL_BYTES
    if needed > chip.vmem_bytes:
        raise ValueError(
            f"The gated delta kernel needs {needed // MIB} MiB of VMEM for these heads, and {chip.name} has "
            f"{chip.vmem_bytes // MIB}; {VMEM_REMEDY}."
        )
    return needed


def decode_seq_bytes(layout: RecurrentLayout, *, tokens: int, waiting: float, writes: float) -> float:
    """`waiting` tokens are in the replay buffer, and the state is written `writes` times. Both may be averages."""
    one = replace(layout, layers=1, replay_tokens=1)
    read_bytes = one.state_slot_bytes + waiting * one.request_arrays(1)["replay_updates"].nbytes
    return read_bytes + tokens * (token_bytes(layout) + one.request_bytes) + writes * one.state_slot_bytes


def mean_decode_seq_bytes(layout: RecurrentLayout, *, tokens: int) -> float:
    """Over the steps from one write of the state to the next, if no draft is rejected."""
    steps_per_write = (layout.replay_tokens - tokens + 1) // tokens
    waiting = tokens * (steps_per_write + 1) / 2 - 1
    return decode_seq_bytes(layout, tokens=tokens, waiting=waiting, writes=1 / steps_per_write)


def token_bytes(layout: RecurrentLayout) -> int:
    """A token's inputs, gates and output."""
    activations = layout.conv_channels + layout.value_width
    return activations * ITEM_BYTES[layout.conv_dtype] + GATE_BYTES
