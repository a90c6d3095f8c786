"""The price of a step: its kernels' bounds, its matrices and its collectives, one after another. It is no timing.

Every layer ends in a collective, so each kernel costs what it does on the rank that has the most for it to do.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_ironwood.costs.attention import TILE_TOKENS, key_bytes
from vllm_ironwood.costs.kernel_prices import AttentionPrices, Chunk, ExpertPrices, GatedDeltaPrices, multiply_seconds
from vllm_ironwood.costs.link_prices import LinkPrices
from vllm_ironwood.costs.memory import held_bytes, weight_bytes
from vllm_ironwood.costs.step import LOGIT_PASSES, layer_weights
from vllm_ironwood.specs import DRAFT, ITEM_BYTES, Deployment, MatrixSpec, WeightSpec
from vllm_ironwood.specs.weights import EMBEDDING

__all__ = ["Chunk", "Prices", "RankLoad", "StepLoad"]

SLOWEST_STEP = 4  # in decode steps: how long a prefill may hold up the requests that decode beside it
LOADING_TOKENS = 128  # in Ironwood's schedules, a matrix takes as long to enter the matrix unit as this many tokens

# XLA's work around a split chunk, in passes over an array in HBM. They are estimates: no compiler has counted them.
SPLIT_QKV_PASSES = 2
SPLIT_OUTPUT_PASSES = 5
SPLIT_STATE_PASSES = 12
SPLIT_QUERY_PASSES = 4
SPLIT_PAGE_PASSES = 4
SHARED_KEYS_STEP = 4096  # a split prompt's pages are sent to its group in multiples of this many tokens


class RankLoad(NamedTuple):
    decodes: float = 0  # sequences, each of `deployment.decode_tokens` tokens
    keys: float = 0  # their contexts, added up
    chunks: Sequence[Chunk] = ()
    slice: Chunk | None = None  # its part of a chunk that is split over ranks


class StepLoad(NamedTuple):
    bucket: int
    ranks: Sequence[RankLoad]  # one for each rank


@dataclass(frozen=True)
class Prices:
    deployment: Deployment
    attention: AttentionPrices
    gated_delta: GatedDeltaPrices
    experts: ExpertPrices | None
    draft_experts: ExpertPrices | None
    links: LinkPrices
    _by_bucket: dict[int, float] = field(default_factory=dict, repr=False, compare=False)
    _split_by_bucket: dict[int, float] = field(default_factory=dict, repr=False, compare=False)
    _most_by_tiles: dict[int, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, deployment: Deployment, *, measured_links: bool = False) -> "Prices":
        has_experts = deployment.model.experts is not None
        return cls(
            deployment,
            AttentionPrices.of(deployment),
            GatedDeltaPrices.of(deployment),
            ExpertPrices.of(deployment) if has_experts else None,
            ExpertPrices.of(deployment, under=DRAFT) if has_experts and deployment.drafts else None,
            LinkPrices.of(deployment, measured=measured_links),
        )

    def seconds(self, step: StepLoad) -> float:
        deployment = self.deployment
        bucket = step.bucket
        decode_tokens = deployment.decode_tokens
        tokens = seqs = attention = drafting = delta = split_end = 0.0
        for decodes, keys, chunks, part in step.ranks:
            own_tokens = decodes * decode_tokens
            own_attention = self.attention.decode_seconds(decodes, keys)
            drafting = max(drafting, own_attention)
            own_delta = self.gated_delta.seconds(decodes, (*chunks, part, part) if part else chunks)
            if part:
                split_end = max(split_end, part.context + part.tokens)
                chunks = (*chunks, part)
            if chunks:
                own_attention += self.attention.prefill_seconds(chunks, start=own_tokens, bucket=bucket)
                own_tokens += sum(chunk.tokens for chunk in chunks)
            attention = max(attention, own_attention)
            delta = max(delta, own_delta)
            tokens += own_tokens
            seqs += decodes
        if bucket not in self._by_bucket:
            self._by_bucket[bucket] = self._bucket_seconds(bucket)
        seconds = self._by_bucket[bucket] + deployment.drafts * drafting
        seconds += deployment.model.attention_layers * attention + deployment.recurrent.layers * delta
        if self.experts:
            seconds += deployment.model.layers * self.experts.seconds(tokens, deployment.ranks * bucket)
        if self.draft_experts:
            seconds += deployment.drafts * self.draft_experts.seconds(seqs, deployment.total_seqs)
        if split_end:
            seconds += self._split_seconds(bucket, split_end)
        return seconds

    def most_prefill_tokens(self, context: int) -> int:
        """The largest chunk that keeps a step within `SLOWEST_STEP` of the decode step that its request will join.

        Only length is a reason to shorten a chunk, and less than a tile would cost as much as a whole one.
        """
        tiles = -(-context // TILE_TOKENS)
        if tiles not in self._most_by_tiles:
            self._most_by_tiles[tiles] = self._most_prefill_tokens(tiles * TILE_TOKENS)
        return self._most_by_tiles[tiles]

    def _most_prefill_tokens(self, context: int) -> int:
        deployment = self.deployment
        most = deployment.max_tokens
        seqs = min(deployment.max_num_seqs, most // deployment.decode_tokens)
        others = [RankLoad(seqs)] * (deployment.ranks - 1)
        bucket = deployment.bucket_for(seqs * deployment.decode_tokens)
        decode = self.seconds(StepLoad(bucket, [RankLoad(seqs, context), *others]))

        def prefill(tokens: int, context: int) -> float:
            """In the largest bucket, if another rank may fill that."""
            bucket = deployment.bucket_for(most if others else tokens)
            return self.seconds(StepLoad(bucket, [RankLoad(chunks=[Chunk(tokens, context)]), *others]))

        if prefill(most, context) - prefill(most, 0) <= decode:
            return most
        # Where a full bucket alone takes longer than that, attention still gets a decode step's time.
        limit = max(SLOWEST_STEP * decode, prefill(0, 0) + decode)
        sizes = [*range(TILE_TOKENS, most, TILE_TOKENS), most]
        fitting = bisect.bisect_right(sizes, limit, key=lambda tokens: prefill(tokens, context))
        return sizes[max(fitting - 1, 0)]

    def _bucket_seconds(self, bucket: int) -> float:
        """What does not depend on the tokens in it."""
        deployment = self.deployment
        seconds = self._dense_seconds(layer_weights(deployment), bucket)
        seconds += deployment.model.layers * self.links.layer_seconds(bucket)
        seconds += self._head_seconds(deployment.decode_tokens, passes=LOGIT_PASSES)
        if deployment.drafts:
            # The draft head stores keys and values for the whole bucket, and then decodes a token of each request.
            weights = [weight for weight in deployment.weights if weight.path.startswith(DRAFT)]
            storing = [weight for weight in weights if weight.path.endswith((".merge", ".key", ".value"))]
            tokens = deployment.padded(deployment.max_num_seqs)
            guess = self._dense_seconds(weights, tokens) + self.links.layer_seconds(tokens)
            seconds += self._dense_seconds(storing, bucket)
            seconds += deployment.drafts * (guess + self._head_seconds(1, passes=1))
        return seconds

    def _dense_seconds(self, weights: Sequence[WeightSpec], bucket: int) -> float:
        """All but the routed experts. Nothing is multiplied by the few matrices that have a type of their own."""
        deployment = self.deployment
        layout = deployment.layout
        seconds = 0.0
        for weight in weights:
            multiplying = 0.0
            if isinstance(weight, MatrixSpec) and weight.local_experts:
                continue
            if isinstance(weight, MatrixSpec) and not weight.dtype:
                tokens = bucket / layout.tp if layout.shards_tokens and not weight.shard else bucket
                multiplying = max(tokens, LOADING_TOKENS) * multiply_seconds(deployment, weight)
            seconds += max(multiplying, held_bytes(deployment, [weight]) / deployment.chip.hbm_bytes_per_second)
        return seconds

    def _head_seconds(self, tokens: int, *, passes: int) -> float:
        """For `tokens` of every request that could run. Each device has its part of the vocabulary."""
        deployment = self.deployment
        chip = deployment.chip
        logits = tokens * deployment.total_seqs * deployment.padded_vocab / deployment.devices
        reading = weight_bytes(deployment, under=EMBEDDING) / chip.hbm_bytes_per_second
        multiplying = 2 * logits * deployment.model.hidden / chip.bf16_flops_per_second
        return max(reading, multiplying) + passes * 4 * logits / chip.hbm_bytes_per_second

    def _split_seconds(self, bucket: int, end: float) -> float:
        """What a split chunk that ends at token `end` of its prompt adds around the kernels."""
        deployment = self.deployment
        if bucket not in self._split_by_bucket:
            self._split_by_bucket[bucket] = self._split_bucket_seconds(bucket)
        page_bytes = math.ceil(end / SHARED_KEYS_STEP) * SHARED_KEYS_STEP * key_bytes(deployment.paged)
        sharing = self.links.all_reduce_seconds(deployment.split_ranks, page_bytes)
        copying = SPLIT_PAGE_PASSES * page_bytes / deployment.chip.hbm_bytes_per_second
        return self._split_by_bucket[bucket] + deployment.model.attention_layers * (sharing + copying)

    def _split_bucket_seconds(self, bucket: int) -> float:
        deployment = self.deployment
        group = deployment.split_ranks
        recurrent = deployment.recurrent
        spec = deployment.shard.attention
        item_bytes = ITEM_BYTES[deployment.dtype]
        state_bytes = replace(recurrent, layers=1, state_dtype="float32").state_slot_arrays(1)["states"].nbytes
        widths = SPLIT_QKV_PASSES * recurrent.conv_channels + SPLIT_OUTPUT_PASSES * recurrent.value_width
        delta_bytes = bucket * widths * item_bytes + SPLIT_STATE_PASSES * state_bytes
        query_bytes = SPLIT_QUERY_PASSES * bucket * spec.heads * spec.head_dim * item_bytes
        hbm_bytes = recurrent.layers * delta_bytes + deployment.model.attention_layers * query_bytes
        states = self.links.all_to_all_seconds(group, 2 * state_bytes) + self.links.all_to_all_seconds(
            group, state_bytes
        )
        conv = self.links.gather_seconds(group, (recurrent.conv_taps - 1) * recurrent.conv_channels * item_bytes)
        keys = self.links.gather_seconds(group, 2 * bucket * spec.kv_heads * spec.head_dim * item_bytes)
        links = recurrent.layers * (states + conv) + deployment.paged.layers * keys
        return hbm_bytes / deployment.chip.hbm_bytes_per_second + links
