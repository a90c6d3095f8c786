"""What one device moves and computes in a step, and the least time that this takes."""

from dataclasses import dataclass, replace

from vllm_ironwood.costs.attention import TILE_TOKENS, visible_pairs
from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.costs.gated_delta import decode_seq_bytes
from vllm_ironwood.costs.memory import draft_bytes, expert_bytes, layer_bytes, table_bytes
from vllm_ironwood.costs.stacks import dense_stacks, expert_stacks
from vllm_ironwood.specs.arrays import ITEM_BYTES
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.layout import Layout

LOGIT_PASSES = 4  # the sampler's, for a small top-k with no penalties
IN_CHIP_LINKS = 6  # a chip's halves are joined as if by this many links; Google publishes only the ratio
SLOWEST_STEP = 4  # in decode steps: how long a prefill may hold up the requests that decode beside it


def decode_step_bytes(deployment: Deployment, *, requests: int, context: int) -> dict[str, float]:
    """By what is moved. `requests` are spread evenly over the ranks, routing is uniform, and all drafts stand."""
    model, recurrent, paged, tokens = deployment.model, deployment.recurrent, deployment.paged, deployment.decode_tokens
    rows, experts = requests / deployment.ranks, model.experts
    woken_share = 1 - (1 - experts.top_k / experts.count) ** (requests * tokens) if experts else 0
    steps_per_write = (recurrent.replay_tokens - tokens + 1) // tokens
    waiting = tokens * (steps_per_write + 1) / 2 - 1
    state_bytes = decode_seq_bytes(recurrent, tokens=tokens, waiting=waiting, writes=1 / steps_per_write)
    layer_page_bytes = rows * context * paged.page_bytes / paged.page_tokens / paged.layers
    logit_bytes = 4 * deployment.total_seqs * deployment.padded_vocab / deployment.devices
    return {
        "experts": woken_share * expert_bytes(deployment),
        "other weights": layer_bytes(deployment) - expert_bytes(deployment),
        "recurrent states": rows * recurrent.layers * state_bytes,
        "pages": model.attention_layers * layer_page_bytes,
        "logits": tokens * (table_bytes(deployment) + LOGIT_PASSES * logit_bytes),
        "drafts": deployment.drafts * (draft_bytes(deployment) + table_bytes(deployment) + layer_page_bytes),
    }


def least_step_bytes(deployment: Deployment, *, requests: int, context: int, woken: float) -> float:
    """A device's even share of what any design must read: each weight that is used, each state and each key, once.

    `woken` of its experts have a token in each layer.
    """
    model, paged, recurrent = deployment.model, deployment.paged, deployment.recurrent
    whole = replace(deployment, layout=Layout(1))
    dense = layer_bytes(whole) - expert_bytes(whole) + table_bytes(whole)
    state = recurrent.state_slot_arrays(1)["states"].nbytes * deployment.layout.tp
    keys = context * replace(paged, kv_heads=model.attention.kv_heads).page_bytes / paged.page_tokens
    experts = woken * expert_bytes(whole) / model.experts.count if model.experts else 0
    return experts + (dense + requests * (state + keys)) / deployment.devices


def token_link_bytes(deployment: Deployment) -> float:
    """On the busiest link, for each token of a rank's bucket, in all layers."""
    model, layout, item_bytes = deployment.model, deployment.layout, ITEM_BYTES[deployment.dtype]
    row_bytes = 2 * model.hidden * item_bytes  # out and back
    in_rank = least_link_bytes(layout.tp, row_bytes) or (layout.tp - 1) * row_bytes / IN_CHIP_LINKS
    travel_bytes = model.hidden * (item_bytes + (1 if deployment.fp8_activations else item_bytes))
    feed_forward = least_link_bytes(layout.devices, travel_bytes) if model.experts and layout.shards_tokens else in_rank
    return model.layers * (in_rank + feed_forward) / layout.tp


@dataclass(frozen=True)
class StepSeconds:
    """A step's time by arithmetic, at the chip's peak rates, with no two kinds of work overlapping."""

    deployment: Deployment
    fixed: float  # to read the weights, and every seat's state
    per_token: float  # of the bucket: its matrix work, and its way to the experts and back
    per_pair: float  # of a query and a key, in prefill
    per_key: float  # to read it and its value

    @classmethod
    def of(cls, deployment: Deployment) -> "StepSeconds":
        model, chip, paged = deployment.shard, deployment.chip, deployment.paged
        moved = decode_step_bytes(replace(deployment, drafts=0), requests=deployment.total_seqs, context=0)
        routed_share = deployment.ranks * model.experts.top_k / model.experts.count if model.experts else 0
        dense, experts = dense_stacks(deployment), expert_stacks(deployment)
        woken = moved["experts"] / expert_bytes(deployment) if experts else 0
        stalls = sum(s.stall_seconds(chip) for s in dense) + woken * sum(s.stall_seconds(chip) for s in experts)
        work = sum(s.token_seconds(chip) for s in dense) + routed_share * sum(s.token_seconds(chip) for s in experts)
        pair_flops = 4 * model.attention_layers * model.attention.heads * model.attention.head_dim
        return cls(
            deployment,
            fixed=sum(moved.values()) / chip.hbm_bytes_per_second + stalls,
            per_token=work + token_link_bytes(deployment) / chip.link_bytes_per_second,
            per_pair=pair_flops / chip.bf16_flops_per_second,
            per_key=paged.page_bytes / paged.page_tokens / chip.hbm_bytes_per_second,
        )

    def decode(self, context: int) -> float:
        """With every seat taken, and `context` keys to read in all."""
        return self.fixed + self.deployment.max_num_seqs * self.per_token + context * self.per_key

    def prefill(self, tokens: int, context: int) -> float:
        """In the largest bucket, if another rank may fill that."""
        bucket = self.deployment.max_tokens if self.deployment.ranks > 1 else tokens
        return self.fixed + bucket * self.per_token + visible_pairs(context, tokens) * self.per_pair

    def most_prefill_tokens(self, context: int) -> int:
        """The largest chunk that keeps a step within `SLOWEST_STEP` of the decode step that its request will join.

        Only length is a reason to cut a chunk, and less than a tile would cost as much as a whole one.
        """
        decode, tokens = self.decode(context), self.deployment.max_tokens
        if tokens * context * self.per_pair > decode:
            # Where a full bucket alone takes longer than that, attention still gets a decode step's time.
            limit = max(SLOWEST_STEP * decode, self.prefill(0, context) + decode)
            while tokens > TILE_TOKENS and self.prefill(tokens, context) > limit:
                tokens = (tokens - 1) // TILE_TOKENS * TILE_TOKENS
        return tokens
