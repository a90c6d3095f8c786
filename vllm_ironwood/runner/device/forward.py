"""The forward program: from the packed batch to the last hidden states, as one device runs it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.model.qwen import QwenWeights, decoder
from vllm_ironwood.model.step import Step
from vllm_ironwood.model.vocabulary import embed
from vllm_ironwood.runner.batch import Batch
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.progress import Progress, is_decode, look_up, row_seats
from vllm_ironwood.runner.device.state_writes import plan_slots
from vllm_ironwood.specs.deployment import Deployment


def forward(
    caches: Caches,
    weights: QwenWeights,
    progress: Progress,
    packed: Array,
    *,
    tokens: int,
    deployment: Deployment,
    kernels: Kernels,
) -> tuple[Caches, Array, Array]:
    """Return the caches, the hidden states, and whether each seat's prompt has met NaN or infinity.

    The hidden states are padded to the largest bucket, so that one sampling program follows every bucket.
    """
    batch = Batch.view(packed, deployment)
    rows = progress.own_sequences(batch)
    state_slots, cursors = plan_slots(caches.cursors, batch, rows, replay_tokens=deployment.recurrent.replay_tokens)
    seats, columns, pages = batch.new_pages[lax.axis_index("dp")].T
    page_table = caches.page_table.at[seats, columns].set(pages, mode="drop")
    step = Step.of(deployment.model, kernels, rows, page_table, shifts=batch.own_shifts(tokens))

    x = embed(weights.vocabulary, look_up(batch.token_ids[:, :tokens], progress.tokens), caches.encoder_cache)
    x, states, paged = decoder(weights, caches.states, caches.pages, x, state_slots=state_slots, step=step)
    caches = Caches(states, paged, page_table, cursors, caches.encoder_cache)
    hidden = jnp.pad(x, ((0, deployment.token_buckets[-1] - tokens), (0, 0)))
    return caches, hidden, _failed_prefills(x, batch)


def _failed_prefills(hidden: Array, batch: Batch) -> Array:
    """i32[seats], on all devices. A decode is left to the sampler, which knows the tokens that stand."""
    is_bad = lax.all_gather(~jnp.isfinite(hidden).all(axis=1), "dp")[:, None]
    token = jnp.arange(len(hidden))
    in_row = (batch.starts[:, :-1, None] <= token) & (token < batch.starts[:, 1:, None])
    has_failed = (is_bad & in_row).any(axis=2) & ~is_decode(batch)
    return jnp.zeros(has_failed.size, jnp.int32).at[row_seats(batch)].set(has_failed.astype(jnp.int32), mode="drop")


def set_pages(caches: Caches, pages: Array, req_idx: Array) -> Caches:
    """Give a seat a whole row of the page table, since a cached prefix can have more pages than a batch holds."""
    seats = len(caches.page_table)
    own_seat = jnp.where(req_idx // seats == lax.axis_index("dp"), req_idx % seats, seats)
    return replace(caches, page_table=caches.page_table.at[own_seat].set(pages, mode="drop"))
