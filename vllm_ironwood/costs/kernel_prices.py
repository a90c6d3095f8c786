"""The bound of each kernel in one layer on one device: the longer of its HBM traffic and its instructions.

Bytes and FLOPs come from shapes. The constants are fitted to the compiler's schedules for Ironwood, which are in
`benchmarks/results/`. None is a timing. Each `seconds` is for the scheduler's hot path, and `work` divides it up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_ironwood.costs import attention, gated_delta
from vllm_ironwood.costs.experts import most_batch_tokens
from vllm_ironwood.costs.load import Chunk
from vllm_ironwood.costs.memory import held_bytes
from vllm_ironwood.costs.work import Work
from vllm_ironwood.costs.xla_prices import LOADING_TOKENS, multiply_seconds
from vllm_ironwood.specs import ITEM_BYTES, Deployment, Format, MatrixSpec

CYCLE_SECONDS = 1 / 2.2e9  # Ironwood's clock, as in the recorded bounds

ATTENTION_SEQ_SECONDS = 1190 * CYCLE_SECONDS  # to start and finish a decoded sequence
ATTENTION_SPAN_SECONDS = 2600 * CYCLE_SECONDS  # to start and finish a prompt's part of a tile
ATTENTION_VALUES_PER_CYCLE = 4096  # of keys and values, on their way into the matrix units in a decode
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
LEAST_UNPACKING_FRACTION = 0.96  # of those, which are at 8,192 keys; the 4-bit format comes to this at 100,000
PREFILL_UNPACKING = 3  # as a multiple of a decode's; only the 4-bit format has a recorded prefill

DELTA_LAYER_SECONDS = 3300 * CYCLE_SECONDS  # XLA lays out the gates
DELTA_SEQ_CYCLES = 900  # to start and finish a decoded sequence
DELTA_TOKEN_CYCLES = 13  # for each decoded token and value head
DELTA_CHUNK_CYCLES = 320  # for each chunk of a prompt and value head
DELTA_STATE_CYCLES = 25  # for each prompt and value head, to take its state in and out

EXPERT_LOADING_TOKENS = 170  # with the work around it, a tile takes as long as this many tokens, however few it has
EXPERT_ROW_PADDING = 1.1  # a tile's rows, for each that holds a token
EXPERT_VALUES_PER_CYCLE = 140  # of a token's hidden state, to be gathered for an expert and added to its sum
BLOCK_SCALE_SLOWDOWN = 2  # exact FP8 blocks are half as deep as the matrix unit


@dataclass(frozen=True, slots=True)
class AttentionPrices:
    """In seconds."""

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
        load_key = 2 * spec.kv_heads * spec.head_dim / ATTENTION_VALUES_PER_CYCLE * CYCLE_SECONDS
        pair = 4 * spec.heads * spec.head_dim / chip.bf16_flops_per_second
        return cls(
            read_key=key_bytes / chip.hbm_bytes_per_second,
            read_token=token_bytes / chip.hbm_bytes_per_second,
            load_key=max(load_key, pair),
            unpack_key=UNPACKING.get(deployment.paged.dtype, 0) * key_bytes / chip.hbm_bytes_per_second,
            pair=pair,
        )

    def seconds(self, decodes: float, keys: float, chunks: Sequence[Chunk], decode_tokens: int, bucket: int) -> float:
        """The chunks follow the decodes in the bucket, and each pays for every tile that it touches."""
        start = decodes * decode_tokens
        reading = keys * self.read_key + start * self.read_token
        loading = keys * self.load_key + decodes * ATTENTION_SEQ_SECONDS
        unpacking = keys * self.unpack_key
        # The builtin `max` would double this method's time.
        issuing = (loading if loading > unpacking else unpacking) + keys * (decode_tokens - 1) * self.pair
        seconds = reading if reading > issuing else issuing
        if not chunks:
            return seconds
        tile = bucket if bucket < attention.TILE_TOKENS else attention.TILE_TOKENS
        multiplying = tile * self.pair / ATTENTION_PEAK_FRACTION + PREFILL_UNPACKING * self.unpack_key
        per_key = multiplying if multiplying > self.read_key else self.read_key
        for tokens, context in chunks:
            spans = math.ceil((start % tile + tokens) / tile)
            mean_keys = context + (tokens + (tokens if tokens < tile else tile)) / 2
            seconds += spans * (mean_keys * per_key + ATTENTION_SPAN_SECONDS)
            start += tokens
        return seconds

    def work(self, decodes: float, keys: float, chunks: Sequence[Chunk], decode_tokens: int, bucket: int) -> Work:
        """A chunk's keys count once, since reading them again for each tile hides behind the matrix work."""
        unpacking = keys * self.unpack_key * LEAST_UNPACKING_FRACTION
        reading = max(keys * self.read_key + decodes * decode_tokens * self.read_token, unpacking)
        reading += sum(context for _, context in chunks) * self.read_key
        pairs = keys * decode_tokens + sum(tokens * (context + tokens / 2) for tokens, context in chunks)
        seconds = self.seconds(decodes, keys, chunks, decode_tokens, bucket)
        return Work.of_operation("pages", hbm=reading, matrix=pairs * self.pair, seconds=seconds)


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

    def seconds(self, decodes: float, chunks: Sequence[Chunk]) -> float:
        seconds = DELTA_LAYER_SECONDS + decodes * self.seq
        start = decodes * self.decode_tokens
        for tokens, _ in chunks:
            whole_chunks = math.ceil((start % gated_delta.TILE_TOKENS + tokens) / gated_delta.CHUNK_TOKENS)
            seconds += whole_chunks * self.chunk + self.prompt
            start += tokens
        return seconds

    def work(self, decodes: float, chunks: Sequence[Chunk]) -> Work:
        """A prefill is limited by its vector work, so all of it counts as overhead."""
        return Work.of_operation("recurrent states", hbm=decodes * self.read_seq, seconds=self.seconds(decodes, chunks))


@dataclass(frozen=True, slots=True)
class ExpertPrices:
    """In seconds, under uniform routing. A row is one token for each of the device's experts."""

    picked_fraction: float  # of the experts, by one token
    batch_tokens: int  # each batch of so many reads the weights again
    read_weights: float  # of all the device's experts, with any wait to widen them
    read_row: float
    write_sum: float  # of one token
    row_at_peak: float  # on the matrix units
    multiply_row: float
    permute_row: float

    @classmethod
    def of(cls, deployment: Deployment, *, under: str = "") -> "ExpertPrices":
        """Of the layers whose weights' paths start with `under`."""
        model = deployment.model
        assert model.experts
        hbm_rate = deployment.chip.hbm_bytes_per_second
        matrices = [
            replace(weight, layers=weight.layers[:1])
            for weight in deployment.weights
            if isinstance(weight, MatrixSpec) and weight.path.startswith(f"{under}feed_forward.experts.")
        ]
        form = deployment.form_of(matrices[0])
        item_bytes = ITEM_BYTES[deployment.dtype]
        row_values = matrices[0].local_experts * model.hidden
        row_at_peak = sum(multiply_seconds(deployment, matrix) for matrix in matrices)
        has_block_scales = form.format is Format.FP8_BLOCKS and not form.takes_fp8
        return cls(
            picked_fraction=model.experts.top_k / model.experts.count,
            batch_tokens=most_batch_tokens(deployment.chip),
            read_weights=max(held_bytes(deployment, matrices) / hbm_rate, LOADING_TOKENS * row_at_peak),
            read_row=row_values * (1 if form.takes_fp8 else item_bytes) / hbm_rate,
            write_sum=model.hidden * item_bytes / hbm_rate,
            row_at_peak=row_at_peak,
            multiply_row=EXPERT_ROW_PADDING * row_at_peak * (BLOCK_SCALE_SLOWDOWN if has_block_scales else 1),
            permute_row=row_values / EXPERT_VALUES_PER_CYCLE * CYCLE_SECONDS,
        )

    def seconds(self, tokens: float, padded_tokens: int) -> float:
        """`tokens` of all ranks are routed, and the device's kernel is given `padded_tokens`."""
        sweeps = self._sweeps(tokens, padded_tokens)
        rows = tokens * self.picked_fraction
        moving = sweeps * self.read_weights + rows * self.read_row + padded_tokens * self.write_sum
        multiplying = max(sweeps * EXPERT_LOADING_TOKENS * self.row_at_peak, rows * self.multiply_row)
        return max(moving, multiplying + rows * self.permute_row)

    def work(self, tokens: float, padded_tokens: int) -> Work:
        """As in the benchmarks' floor, gathering the tokens and writing their sums count as overhead."""
        return Work.of_operation(
            "experts",
            hbm=self._sweeps(tokens, padded_tokens) * self.read_weights,
            matrix=tokens * self.picked_fraction * self.row_at_peak,
            seconds=self.seconds(tokens, padded_tokens),
        )

    def _sweeps(self, tokens: float, padded_tokens: int) -> float:
        """How many times an expert is read, on average."""
        batches = -(-padded_tokens // self.batch_tokens)
        return batches * (1 - (1 - self.picked_fraction) ** (tokens / batches))
