"""The bound of each kernel in one layer on one device: the longer of its HBM traffic and its instructions.

Bytes and FLOPs come from shapes. The constants are fitted to the compiler's schedules for Ironwood, which are in
`benchmarks/results/`. None is a timing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_ironwood.costs import attention, gated_delta
from vllm_ironwood.costs.experts import most_batch_tokens
from vllm_ironwood.costs.memory import held_bytes
from vllm_ironwood.specs import ITEM_BYTES, Deployment, MatrixSpec

CYCLE_SECONDS = 1 / 2.2e9  # Ironwood's clock, as in the recorded bounds

ATTENTION_SEQ_CYCLES = 1190  # to start and finish a decoded sequence
ATTENTION_VALUES_PER_CYCLE = 4096  # of keys and values, on their way into the matrix units in a decode
ATTENTION_SPAN_CYCLES = 2600  # to start and finish a prompt's part of a tile
ATTENTION_PEAK_FRACTION = 0.94  # of the matrix units' rate, in prefill
# A decode's time over such pages, as a multiple of the time to read them.
UNPACKING = {
    "turboquant_k8v4": 1.03,
    "turboquant_4bit_nc": 1.43,
    "turboquant_k3v4_nc": 1.86,
    "turboquant_3bit_nc": 2.37,
    "turboquant_3bit_qjl": 2.93,
    "turboquant_2p5bit": 2.56,
}

DELTA_LAYER_CYCLES = 3300  # XLA lays out the gates
DELTA_SEQ_CYCLES = 900  # to start and finish a decoded sequence
DELTA_TOKEN_CYCLES = 13  # for each decoded token and value head
DELTA_CHUNK_CYCLES = 320  # for each chunk of a prompt and value head
DELTA_STATE_CYCLES = 25  # for each prompt and value head, to take its state in and out

EXPERT_LOADING_TOKENS = 168  # an expert takes as long to enter the matrix units as this many tokens to pass them
EXPERT_PEAK_FRACTION = 0.77  # of the matrix units' rate; the rest goes to padding rows, and to gathering and summing


class Chunk(NamedTuple):
    """Consecutive tokens of a prompt."""

    tokens: float
    context: float  # the tokens before it


@dataclass(frozen=True, slots=True)
class AttentionPrices:
    """In seconds."""

    decode_tokens: int
    read_key: float  # with its value, from HBM
    read_token: float  # a query, its result, and its own key and value
    load_key: float  # into the matrix units
    unpack_key: float
    pair: float  # of a query and a key, at the peak rate

    @classmethod
    def of(cls, deployment: Deployment) -> "AttentionPrices":
        chip = deployment.chip
        spec = deployment.shard.attention
        key_bytes = attention.key_bytes(deployment.paged)
        token_bytes = 2 * (spec.heads + spec.kv_heads) * spec.head_dim * ITEM_BYTES[deployment.dtype] + key_bytes
        return cls(
            deployment.decode_tokens,
            read_key=key_bytes / chip.hbm_bytes_per_second,
            read_token=token_bytes / chip.hbm_bytes_per_second,
            load_key=2 * spec.kv_heads * spec.head_dim / ATTENTION_VALUES_PER_CYCLE * CYCLE_SECONDS,
            unpack_key=UNPACKING.get(deployment.paged.dtype, 0) * key_bytes / chip.hbm_bytes_per_second,
            pair=4 * spec.heads * spec.head_dim / chip.bf16_flops_per_second,
        )

    def decode_seconds(self, seqs: float, keys: float) -> float:
        reading = keys * self.read_key + seqs * self.decode_tokens * self.read_token
        loading = seqs * ATTENTION_SEQ_CYCLES * CYCLE_SECONDS + keys * self.load_key
        drafting = keys * (self.decode_tokens - 1) * self.pair
        return max(reading, loading + drafting, keys * self.unpack_key + drafting)

    def prefill_seconds(self, chunks: Sequence[Chunk], *, start: float, bucket: int) -> float:
        """The chunks lie end to end from token `start` of the bucket. Each pays for every tile that it touches."""
        tile = min(bucket, attention.TILE_TOKENS)
        per_key = max(tile * self.pair / ATTENTION_PEAK_FRACTION + self.unpack_key, self.read_key)
        seconds = 0.0
        for tokens, context in chunks:
            spans = math.ceil((start % tile + tokens) / tile)
            mean_keys = context + (tokens + min(tokens, tile)) / 2
            seconds += spans * (mean_keys * per_key + ATTENTION_SPAN_CYCLES * CYCLE_SECONDS)
            start += tokens
        return seconds


@dataclass(frozen=True, slots=True)
class GatedDeltaPrices:
    """In seconds."""

    decode_tokens: int
    read_seq: float  # a decode's HBM traffic, with its state's writes in their long-run proportion
    seq: float  # a decode's bound
    chunk: float
    prompt: float  # beyond its chunks

    @classmethod
    def of(cls, deployment: Deployment) -> "GatedDeltaPrices":
        layout = deployment.recurrent
        tokens = deployment.decode_tokens
        read_seq = gated_delta.mean_decode_seq_bytes(layout, tokens=tokens) / deployment.chip.hbm_bytes_per_second
        issue_cycles = DELTA_SEQ_CYCLES + DELTA_TOKEN_CYCLES * tokens * layout.value_heads
        return cls(
            tokens,
            read_seq=read_seq,
            seq=max(read_seq, issue_cycles * CYCLE_SECONDS),
            chunk=DELTA_CHUNK_CYCLES * layout.value_heads * CYCLE_SECONDS,
            prompt=DELTA_STATE_CYCLES * layout.value_heads * CYCLE_SECONDS,
        )

    def seconds(self, decodes: float, chunks: Sequence[Chunk] = ()) -> float:
        seconds = DELTA_LAYER_CYCLES * CYCLE_SECONDS + decodes * self.seq
        start = decodes * self.decode_tokens
        for tokens, _ in chunks:
            whole_chunks = math.ceil((start % gated_delta.TILE_TOKENS + tokens) / gated_delta.CHUNK_TOKENS)
            seconds += whole_chunks * self.chunk + self.prompt
            start += tokens
        return seconds


@dataclass(frozen=True, slots=True)
class ExpertPrices:
    """In seconds, under uniform routing."""

    picked_fraction: float  # of the experts, by one token
    batch_tokens: int  # each batch of so many reads the weights again
    read_weights: float  # of all the device's experts
    read_pairs: float  # one token, once for each of the device's experts
    write_sum: float  # of one token
    multiply: float  # one token by all the device's experts, at the peak rate

    @classmethod
    def of(cls, deployment: Deployment, *, under: str = "") -> "ExpertPrices":
        """Of the layers whose weights' paths start with `under`."""
        model = deployment.model
        assert model.experts
        hbm_rate = deployment.chip.hbm_bytes_per_second
        path = f"{under}feed_forward.experts."
        matrices = [
            replace(weight, layers=weight.layers[:1])
            for weight in deployment.weights
            if isinstance(weight, MatrixSpec) and weight.path.startswith(path)
        ]
        item_bytes = ITEM_BYTES[deployment.dtype]
        activation_bytes = 1 if deployment.form_of(matrices[0]).takes_fp8 else item_bytes
        return cls(
            picked_fraction=model.experts.top_k / model.experts.count,
            batch_tokens=most_batch_tokens(deployment.chip),
            read_weights=held_bytes(deployment, matrices) / hbm_rate,
            read_pairs=matrices[0].local_experts * model.hidden * activation_bytes / hbm_rate,
            write_sum=model.hidden * item_bytes / hbm_rate,
            multiply=sum(multiply_seconds(deployment, matrix) for matrix in matrices),
        )

    def hbm_and_issue_seconds(self, tokens: float, padded_tokens: int) -> tuple[float, float]:
        """Both counts are of all ranks together."""
        batches = -(-padded_tokens // self.batch_tokens)
        sweeps = batches * (1 - (1 - self.picked_fraction) ** (tokens / batches))
        rows = tokens * self.picked_fraction
        hbm = sweeps * self.read_weights + rows * self.read_pairs + padded_tokens * self.write_sum
        return hbm, (sweeps * EXPERT_LOADING_TOKENS + rows / EXPERT_PEAK_FRACTION) * self.multiply

    def seconds(self, tokens: float, padded_tokens: int) -> float:
        return max(self.hbm_and_issue_seconds(tokens, padded_tokens))


def multiply_seconds(deployment: Deployment, weight: MatrixSpec) -> float:
    """One token by every matrix in a device's stack, at the peak rate."""
    chip = deployment.chip
    peak = chip.fp8_flops_per_second if deployment.form_of(weight).takes_fp8 else chip.bf16_flops_per_second
    return 2 * math.prod(weight.stack + weight.sides) / peak
