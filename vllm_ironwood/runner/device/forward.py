"""The forward program: from the packed batch to the last hidden states, as one device runs it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels import NULL_STATE_SLOT, Kernels, RaggedBatch, StateSlots
from vllm_ironwood.model.lora import Adapters, with_adapters
from vllm_ironwood.model.qwen import Carry, QwenWeights, decoder
from vllm_ironwood.model.step import Step
from vllm_ironwood.model.vocabulary import embed
from vllm_ironwood.parallel.context import split_kernels
from vllm_ironwood.parallel.context.split import Split
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.batch import Batch
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.progress import Progress, global_req_indices, is_decode, look_up
from vllm_ironwood.specs import Deployment
from vllm_ironwood.state_cache.writes import LastWrite, StateOrder, state_access


def forward(
    caches: Caches,
    weights: QwenWeights,
    progress: Progress,
    packed: Array,
    adapters: Adapters,
    *,
    tokens: int,
    splits: bool,
    deployment: Deployment,
    kernels: Kernels,
) -> tuple[Caches, Array, Array, Array | None]:
    """Return the caches, the hidden states, whether each request's prompt has met NaN or infinity, and the routing.

    The hidden states are padded to the largest bucket, so that one sampling program follows every bucket.
    """
    batch = Batch.view(packed, deployment)
    seqs = progress.own_sequences(batch)
    state_slots, last_writes = plan_state_slots(
        caches.last_writes, batch, seqs, replay_tokens=deployment.recurrent.replay_tokens
    )
    req_indices, columns, pages = batch.new_pages[lax.axis_index("dp")].T
    page_table = caches.page_table.at[req_indices, columns].set(pages, mode="drop")
    step = own_step(batch, seqs, page_table, tokens=tokens, splits=splits, deployment=deployment, kernels=kernels)
    if deployment.lora:
        slots = batch.adapter_slots[lax.axis_index("dp"), :tokens, None]
        weights = with_adapters(weights, adapters, in_slot=slots == 1 + jnp.arange(deployment.lora.slots))

    x = embed(weights.vocabulary, look_up(batch.token_ids[:, :tokens], progress.tokens), caches.encoder_cache)
    carry = Carry(x, caches.states, caches.pages, _room_for_routing(len(x), deployment))
    x, states, paged, expert_ids = decoder(weights, carry, state_slots=state_slots, step=step)
    caches = Caches(states, paged, page_table, last_writes, caches.encoder_cache)
    hidden = jnp.pad(x, ((0, deployment.token_buckets[-1] - tokens), (0, 0)))
    routing = None if expert_ids is None else _gather_routing(expert_ids, deployment)
    return caches, hidden, _failed_prefills(x, batch, splits=splits), routing


def own_step(
    batch: Batch,
    seqs: RaggedBatch,
    page_table: Array,
    *,
    tokens: int,
    splits: bool,
    deployment: Deployment,
    kernels: Kernels,
) -> Step:
    if splits:
        split = Split.of(batch.slices, seqs, size=deployment.split_ranks)
        kernels = split_kernels(kernels, split)
        seqs = split.with_slice(seqs)
    return Step.of(deployment.model, kernels, seqs, page_table, shifts=batch.own_shifts(tokens))


def _room_for_routing(own_tokens: int, deployment: Deployment) -> Array | None:
    model = deployment.model
    if not (model.experts and deployment.returns_routed_experts):
        return None
    return jnp.zeros((model.layers, own_tokens, model.experts.top_k), jnp.int32)


def _gather_routing(expert_ids: Array, deployment: Deployment) -> Array:
    """[ranks, tokens, layers * top_k], on all devices. A last axis of top_k alone would be padded to 128."""
    by_token = expert_ids.swapaxes(0, 1).reshape(expert_ids.shape[1], -1).astype(deployment.expert_id_dtype)
    if deployment.layout.shards_tokens:
        by_token = lax.all_gather(by_token, ALL_AXES, tiled=True)
    return by_token.reshape(deployment.ranks, -1, by_token.shape[1])


def _failed_prefills(hidden: Array, batch: Batch, *, splits: bool) -> Array:
    """i32[total_seqs], on all devices. A decode is left to the sampler, which knows which drafts are accepted."""
    is_bad = lax.all_gather(~jnp.isfinite(hidden).all(axis=1), "dp")[:, None]
    token = jnp.arange(len(hidden))
    in_seq = (batch.starts[:, :-1, None] <= token) & (token < batch.starts[:, 1:, None])
    has_failed = (is_bad & in_seq).any(axis=2) & ~is_decode(batch)
    if splits:
        ends = batch.starts[:, -1:]
        is_guest = batch.slices.slice_owner != jnp.arange(len(ends))
        in_slice = (ends <= token) & (token < ends + batch.slices.slice_tokens[:, None])
        slice_failed = (is_bad[:, 0] & in_slice).any(axis=1) & is_guest
        owners = batch.slices.slice_owner
        has_failed = has_failed.at[owners, batch.num_seqs[owners] - 1].max(slice_failed)
    by_request = jnp.zeros(has_failed.size, jnp.int32)
    return by_request.at[global_req_indices(batch)].set(has_failed.astype(jnp.int32), mode="drop")


def set_pages(caches: Caches, pages: Array, req_idx: Array) -> Caches:
    """Set a request's whole row of the page table, since a cached prefix can have more pages than a batch holds."""
    max_num_seqs = len(caches.page_table)
    row = jnp.where(req_idx // max_num_seqs == lax.axis_index("dp"), req_idx % max_num_seqs, max_num_seqs)
    return replace(caches, page_table=caches.page_table.at[row].set(pages, mode="drop"))


def plan_state_slots(
    last_writes: LastWrite, batch: Batch, seqs: RaggedBatch, *, replay_tokens: int
) -> tuple[StateSlots, LastWrite]:
    """`last_writes` has arrays by request index, and is returned as it is after the step."""
    seq = jnp.arange(len(seqs.req_indices))
    access = state_access(
        jnp,
        StateOrder(*(field[lax.axis_index("dp")] for field in batch.state_orders)),
        LastWrite(*(array[seqs.req_indices] for array in last_writes)),
        context=seqs.context,
        tokens=jnp.diff(seqs.starts),
        is_prefill=seq >= seqs.num_decodes,
        decode_tokens=seqs.decode_tokens,
        replay_tokens=replay_tokens,
    )
    writers = jnp.where((seq < seqs.num_seqs) & (access.write != NULL_STATE_SLOT), seqs.req_indices, len(seq))
    slot = last_writes.slot.at[writers].set(access.write, mode="drop")
    position = last_writes.position.at[writers].set(access.write_at, mode="drop")
    return access, LastWrite(slot, position)
