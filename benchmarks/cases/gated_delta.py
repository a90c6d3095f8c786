"""One 397B linear attention layer on one device: both kernels, and the XLA operations around them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import Array, ShapeDtypeStruct

from benchmarks.schedule import Case
from vllm_ironwood.costs import gated_delta as costs
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache, StateSlots
from vllm_ironwood.kernels.gated_delta.pallas import gated_delta
from vllm_ironwood.kernels.ragged import RaggedBatch
from vllm_ironwood.kernels.target import Target
from vllm_ironwood.specs.arrays import round_up
from vllm_ironwood.specs.chip import TPU7X
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout

MAX_NUM_SEQS = 64
STORED = 1024
LAYOUT = RecurrentLayout(
    layers=45,
    key_heads=16,
    value_heads=64,
    key_dim=128,
    value_dim=128,
    conv_taps=4,
    replay_tokens=16,
    state_dtype="float32",
    conv_dtype="bfloat16",
)


@dataclass(frozen=True)
class Step:
    """Every sequence has STORED tokens in its state slot. A decode writes when another step would not fit."""

    waiting: Sequence[int] = ()  # for each decode, the tokens in its replay buffer
    prefills: Sequence[int] = ()  # for each prefill, its length
    decode_tokens: int = 1
    layout: RecurrentLayout = LAYOUT

    @property
    def lengths(self) -> list[int]:
        return [self.decode_tokens] * len(self.waiting) + list(self.prefills)

    @property
    def contexts(self) -> list[int]:
        return [STORED + waiting for waiting in self.waiting] + [STORED] * len(self.prefills)

    @property
    def writes(self) -> list[bool]:
        return [waiting + 2 * self.decode_tokens > self.layout.replay_tokens for waiting in self.waiting]

    @property
    def prefill_spans(self) -> list[dict[str, int]]:
        starts = itertools.accumulate(self.prefills, initial=len(self.waiting) * self.decode_tokens)
        return [{"start": start, "tokens": tokens} for start, tokens in zip(starts, self.prefills, strict=False)]

    @property
    def bucket(self) -> int:
        return round_up(sum(self.lengths), costs.TILE_TOKENS)


def cases() -> list[Case]:
    # Every filling of the buffer is equally common, so one step holds the write-backs in their long-run proportion.
    steady = [*range(16)] * 4
    return [
        step_case("gdn_prefill", "1,024 tokens", Step(prefills=[1024])),
        step_case("gdn_decode", "64 sequences, float32 state", Step(steady)),
        step_case("gdn_prefill_8", "8 sequences of 128 tokens", Step(prefills=[128] * 8)),
        step_case("gdn_prefill_ragged", "8 sequences of 9 to 371", Step(prefills=[371, 9, 150, 45, 203, 77, 131, 38])),
        step_case("gdn_mixed", "48 decodes and 976 prefill tokens", Step(steady[:48], [976])),
        step_case("gdn_decode_8", "8 sequences, one writing", Step(range(1, 16, 2))),
        step_case(
            "gdn_decode_bf16", "64 sequences, bf16 state", Step(steady, layout=replace(LAYOUT, state_dtype="bfloat16"))
        ),
        step_case("gdn_decode_drafts", "32 sequences with 3 drafts", Step([0, 3, 7, 10] * 8, decode_tokens=4)),
        step_case(
            "gdn_decode_tp8", "8 sequences, an eighth of the heads", Step(range(1, 16, 2), layout=layout_of_shard(8))
        ),
    ]


def layout_of_shard(tp: int) -> RecurrentLayout:
    return replace(LAYOUT, key_heads=LAYOUT.key_heads // tp, value_heads=LAYOUT.value_heads // tp)


def step_case(name: str, work: str, step: Step) -> Case:
    layout = step.layout
    tokens = sum(step.lengths)
    specs = layout.state_slot_arrays(MAX_NUM_SEQS + 1) | layout.request_arrays(MAX_NUM_SEQS)
    gates = ShapeDtypeStruct((step.bucket, layout.value_heads), "float32")
    state_bytes = replace(layout, layers=1).state_slot_arrays(1)["states"].nbytes
    least_bytes = (len(step.waiting) + 2 * len(step.prefills)) * state_bytes + tokens * costs.token_bytes(layout)
    # A token reads its state twice and adds to it once.
    flops = 6 * sum(step.prefills) * layout.value_heads * layout.key_dim * layout.value_dim
    return Case(
        name=name,
        work=work,
        workload={
            "lengths": step.lengths,
            "contexts": step.contexts,
            "state_dtype": layout.state_dtype,
            "heads": (layout.key_heads, layout.value_heads),
        },
        function=_layer,
        arguments=(
            RecurrentCache(**{field: ShapeDtypeStruct(spec.shape, spec.dtype) for field, spec in specs.items()}),
            ShapeDtypeStruct((step.bucket, layout.conv_channels), layout.conv_dtype),
            ShapeDtypeStruct((layout.conv_taps, layout.conv_channels), "float32"),
            (gates, gates),
            np.int32(0),
            *_metadata(step),
        ),
        donate=(0,),
        hbm_bytes=_hbm_bytes(step),
        bf16_flops=flops,
        floor_seconds=max(least_bytes / TPU7X.hbm_bytes_per_second, flops / TPU7X.bf16_flops_per_second),
    )


def _layer(
    cache: RecurrentCache, qkv: Array, weight: Array, gates: tuple, layer: Array, batch: RaggedBatch, slots: StateSlots
) -> tuple[Array, RecurrentCache]:
    return gated_delta(
        cache,
        qkv,
        conv_weight=weight,
        log_decay=gates[0],
        beta=gates[1],
        layer=layer,
        batch=batch,
        slots=slots,
        target=Target(),
    )


def _metadata(step: Step) -> tuple[RaggedBatch, StateSlots]:
    def padded(values: Sequence[int]) -> np.ndarray:
        return np.pad(np.array(values, np.int32), (0, MAX_NUM_SEQS - len(values)))

    lengths = padded(step.lengths)
    contexts = padded(step.contexts)
    req_indices = np.arange(MAX_NUM_SEQS, dtype=np.int32)
    counts = np.int32(len(step.waiting)), np.int32(len(step.lengths))
    writes = padded(step.writes + [True] * len(step.prefills))
    return (
        RaggedBatch(np.cumsum([0, *lengths], dtype=np.int32), contexts, req_indices, *counts, step.decode_tokens),
        StateSlots(req_indices + 1, padded([STORED] * MAX_NUM_SEQS), writes * (req_indices + 1), contexts + lengths),
    )


def _hbm_bytes(step: Step) -> float:
    layout = step.layout
    decodes = sum(
        costs.decode_seq_bytes(layout, tokens=step.decode_tokens, waiting=waiting, writes=writes)
        for waiting, writes in zip(step.waiting, step.writes, strict=True)
    )
    prefills = sum(_prefill_seq_bytes(layout, **span) for span in step.prefill_spans)
    # XLA lays out the gates, and the inputs and outputs of the tokens that could be decodes.
    front = min(step.bucket, MAX_NUM_SEQS * step.decode_tokens)
    return decodes + prefills + 2 * (step.bucket * costs.GATE_BYTES + front * costs.token_bytes(layout))


def _prefill_seq_bytes(layout: RecurrentLayout, *, start: int, tokens: int) -> int:
    """The state is read and written, and the tokens move in whole tiles."""
    moved_tokens = round_up(start % costs.TILE_TOKENS + tokens, costs.TILE_TOKENS)
    return 2 * replace(layout, layers=1).state_slot_bytes + moved_tokens * costs.token_bytes(layout)
