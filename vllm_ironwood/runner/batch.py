"""A step's inputs for all ranks, as one array of int32, so that a step costs one transfer.

The host fills views of the array, and the programs take the same views of their copy. Request indices count over
all ranks, except in the fields that are indexed by rank.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.parallel.context.split import Slices
from vllm_ironwood.runner.device.sampling.metadata import METADATA_FIELDS
from vllm_ironwood.specs import Deployment
from vllm_ironwood.state_cache.writes import StateOrder


@dataclass(frozen=True)
class Batch:
    # By rank and token. A token that the host has not seen is ~i, for entry i of [requests, decode_tokens].
    token_ids: Any  # the table is `Progress.tokens`
    following_ids: Any  # for the draft head, each token's successor; the table is this step's samples
    shifts: Any  # [ranks, 3, tokens]: see `Step.of`. Empty without a vision tower
    adapter_slots: Any  # from 1, and 0 for no adapter. None without LoRA
    # By rank: the fields of `RaggedBatch`. Only the devices know a decode's context.
    starts: Any
    prefill_context: Any
    req_indices: Any
    num_decodes: Any
    num_seqs: Any
    state_orders: StateOrder  # of arrays [ranks, sequences]
    room: Any  # [ranks, sequences]: the tokens that the sequence's pages can hold
    slices: Slices  # of None, without context-parallel prefill
    # By rank: (request index, column, page) for each new entry of the page table. Unused ones are out of range.
    new_pages: Any
    # By request index.
    sample_index: Any  # among its rank's tokens, the first one after which a token is sampled
    samples: Any  # the most to sample: none in mid-prompt, one at its end, and one for each token of a decode
    prefill_end: Any  # the position of that one sample, or 0 in a decode
    sampling_metadata: Any

    @classmethod
    def view(cls, packed: Any, deployment: Deployment) -> "Batch":
        """`packed` is a NumPy or JAX array of `packed_length(deployment)` int32."""
        views = {}
        start = 0
        for name, shape in _shapes(deployment).items():
            views[name] = packed[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        state_orders = StateOrder(*map(views.pop, StateOrder._fields))
        slices = Slices(*(views.pop(name, None) for name in Slices._fields))
        return cls(state_orders=state_orders, slices=slices, **{"adapter_slots": None} | views)

    def own_shifts(self, tokens: int) -> Array:
        """Inside `shard_map`."""
        return self.shifts[lax.axis_index("dp"), :, :tokens] if self.shifts.size else jnp.zeros((3, tokens), jnp.int32)


class StepSize(NamedTuple):
    """What a step's programs are compiled for. As text, it is the end of their names."""

    bucket: int
    splits: bool = False

    def __str__(self) -> str:
        return f"split_{self.bucket}" if self.splits else str(self.bucket)


def step_sizes(deployment: Deployment) -> list[StepSize]:
    return [*map(StepSize, deployment.token_buckets), *(StepSize(size, True) for size in deployment.split_buckets)]


def packed_length(deployment: Deployment) -> int:
    return sum(math.prod(shape) for shape in _shapes(deployment).values())


def _shapes(deployment: Deployment) -> dict[str, tuple[int, ...]]:
    ranks = deployment.ranks
    seqs = deployment.max_num_seqs
    tokens = deployment.token_buckets[-1]
    # A sequence of n tokens, its next drafts included, enters at most 1 + n // page_tokens new pages.
    most_new_pages = seqs + (deployment.max_rank_tokens + seqs * deployment.drafts) // deployment.paged.page_tokens
    return {
        "token_ids": (ranks, tokens),
        "following_ids": (ranks, tokens if deployment.drafts else 0),
        "shifts": (ranks, 3, tokens if deployment.model.vision else 0),
        **({"adapter_slots": (ranks, tokens)} if deployment.lora else {}),
        "starts": (ranks, seqs + 1),
        **dict.fromkeys(("prefill_context", "req_indices", *StateOrder._fields, "room"), (ranks, seqs)),
        **dict.fromkeys(("num_decodes", "num_seqs"), (ranks,)),
        **dict.fromkeys(Slices._fields if deployment.split_ranks > 1 else (), (ranks,)),
        "new_pages": (ranks, most_new_pages, 3),
        **dict.fromkeys(("sample_index", "samples", "prefill_end"), (deployment.total_seqs,)),
        "sampling_metadata": (METADATA_FIELDS, deployment.total_seqs),
    }
