"""What one device moves and computes in a step, and the least time that this takes."""

import math
from dataclasses import dataclass, replace

from vllm_ironwood.costs.attention import TILE_TOKENS, visible_pairs
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.costs.gated_delta import decode_seq_bytes
from vllm_ironwood.costs.memory import expert_bytes, held_bytes, weight_bytes
from vllm_ironwood.specs import DRAFT, ITEM_BYTES, Deployment, MatrixSpec, WeightSpec
from vllm_ironwood.specs.weights import EMBEDDING

LOGIT_PASSES = 4  # the sampler's, for a small top-k with no penalties
IN_CHIP_LINKS = 6  # a chip's halves are joined as if by this many links; Google publishes only the ratio
SLOWEST_STEP = 4  # in decode steps: how long a prefill may hold up the requests that decode beside it
LOADING_TOKENS = 128  # in Ironwood's schedules, a matrix takes as long to enter the matrix unit as this many tokens


def layer_weights(deployment: Deployment) -> list[WeightSpec]:
    """Those of all layers, and the final norm."""
    return [weight for weight in deployment.weights if not weight.path.startswith(("vocabulary.", DRAFT, "vision."))]


def decode_step_bytes(deployment: Deployment, *, requests: int, context: int) -> dict[str, float]:
    """By what is moved. `requests` are spread evenly over the ranks, routing is uniform, and no draft is rejected."""
    experts = deployment.model.experts
    paged = deployment.paged
    tokens = deployment.decode_tokens
    seqs = requests / deployment.ranks
    woken_fraction = 1 - (1 - experts.top_k / experts.count) ** (requests * tokens) if experts else 0
    steps_per_write = (deployment.recurrent.replay_tokens - tokens + 1) // tokens
    waiting = tokens * (steps_per_write + 1) / 2 - 1
    state_bytes = decode_seq_bytes(deployment.recurrent, tokens=tokens, waiting=waiting, writes=1 / steps_per_write)
    layer_page_bytes = seqs * context * paged.page_bytes / paged.page_tokens / paged.layers
    logit_bytes = 4 * deployment.total_seqs * deployment.padded_vocab / deployment.devices
    head_bytes = weight_bytes(deployment, under=EMBEDDING)  # the same size, and there even if the two are tied
    return {
        "experts": woken_fraction * expert_bytes(deployment),
        "other weights": held_bytes(deployment, layer_weights(deployment)) - expert_bytes(deployment),
        "recurrent states": seqs * deployment.recurrent.layers * state_bytes,
        "pages": deployment.model.attention_layers * layer_page_bytes,
        "logits": tokens * (head_bytes + LOGIT_PASSES * logit_bytes),
        "drafts": deployment.drafts * (weight_bytes(deployment, under=DRAFT) + head_bytes + layer_page_bytes),
    }


def token_link_bytes(deployment: Deployment) -> float:
    """On the busiest link, for each token of a rank's bucket, in all layers."""
    model = deployment.model
    layout = deployment.layout
    token_bytes = model.hidden * ITEM_BYTES[deployment.dtype]
    in_rank = least_link_bytes(layout.tp, 2 * token_bytes) or (layout.tp - 1) * 2 * token_bytes / IN_CHIP_LINKS
    trip_bytes = token_bytes + (model.hidden if deployment.fp8_activations else token_bytes)  # to the experts and back
    feed_forward = least_link_bytes(layout.devices, trip_bytes) if model.experts and layout.shards_tokens else in_rank
    return model.layers * (in_rank + feed_forward) / layout.tp


def matrix_seconds(deployment: Deployment, *, of_experts: bool) -> tuple[float, float]:
    """For a device's routed experts, or its layers' other matrices: the time to multiply one token, and the stall.

    The stall is how much longer the matrix unit takes to load them than HBM to deliver them. Only 4 bits widened to 16
    have one. Nothing is multiplied by the few matrices that have a type of their own.
    """
    chip = deployment.chip
    per_token = stall = 0.0
    for weight in layer_weights(deployment):
        if isinstance(weight, MatrixSpec) and not weight.dtype and bool(weight.local_experts) == of_experts:
            peak = chip.fp8_flops_per_second if deployment.form_of(weight).takes_fp8 else chip.bf16_flops_per_second
            seconds = 2 * math.prod(weight.stack + weight.sides) / peak
            per_token += seconds
            stall += max(LOADING_TOKENS * seconds - held_bytes(deployment, [weight]) / chip.hbm_bytes_per_second, 0)
    return per_token, stall


@dataclass(frozen=True)
class StepSeconds:
    """A step's time by arithmetic, at the chip's peak rates, with no two kinds of work overlapping."""

    deployment: Deployment
    fixed: float  # to read the weights, and the states of `max_num_seqs` requests
    per_token: float  # of the bucket: its matrix work, and its way to the experts and back
    per_pair: float  # of a query and a key, in prefill
    per_key: float  # to read it and its value

    @classmethod
    def of(cls, deployment: Deployment) -> "StepSeconds":
        model = deployment.shard
        chip = deployment.chip
        moved = decode_step_bytes(replace(deployment, drafts=0), requests=deployment.total_seqs, context=0)
        expert_load = deployment.ranks * model.experts.top_k / model.experts.count if model.experts else 0
        woken_fraction = moved["experts"] / expert_bytes(deployment) if model.experts else 0
        dense, dense_stall = matrix_seconds(deployment, of_experts=False)
        routed, routed_stall = matrix_seconds(deployment, of_experts=True)
        pair_flops = 4 * model.attention_layers * model.attention.heads * model.attention.head_dim
        return cls(
            deployment,
            fixed=sum(moved.values()) / chip.hbm_bytes_per_second + dense_stall + woken_fraction * routed_stall,
            per_token=dense + expert_load * routed + token_link_bytes(deployment) / chip.link_bytes_per_second,
            per_pair=pair_flops / chip.bf16_flops_per_second,
            per_key=deployment.paged.page_bytes / deployment.paged.page_tokens / chip.hbm_bytes_per_second,
        )

    def decode(self, context: int) -> float:
        """With `max_num_seqs` requests running, and `context` keys to read in all."""
        return self.fixed + self.deployment.max_num_seqs * self.per_token + context * self.per_key

    def prefill(self, tokens: int, context: int) -> float:
        """In the largest bucket, if another rank may fill that."""
        bucket = self.deployment.max_tokens if self.deployment.ranks > 1 else tokens
        return self.fixed + bucket * self.per_token + visible_pairs(context, tokens) * self.per_pair

    def most_prefill_tokens(self, context: int) -> int:
        """The largest chunk that keeps a step within `SLOWEST_STEP` of the decode step that its request will join.

        Only length is a reason to shorten a chunk, and less than a tile would cost as much as a whole one.
        """
        decode = self.decode(context)
        tokens = self.deployment.max_tokens
        if tokens * context * self.per_pair > decode:
            # Where a full bucket alone takes longer than that, attention still gets a decode step's time.
            limit = max(SLOWEST_STEP * decode, self.prefill(0, context) + decode)
            while tokens > TILE_TOKENS and self.prefill(tokens, context) > limit:
                tokens = (tokens - 1) // TILE_TOKENS * TILE_TOKENS
        return tokens
