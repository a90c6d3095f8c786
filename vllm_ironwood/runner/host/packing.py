"""Packs a plan into the step's batch. It only reads the request table, and decoding requests cost no Python each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_ironwood.runner.batch import Batch, StepSize, packed_length
from vllm_ironwood.runner.host.prompt_logprobs import ScoredChunk
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.host.routed_experts import Routing
from vllm_ironwood.runner.plan import StepPlan


class Chunk(NamedTuple):
    """Those of a prompt's tokens that one rank computes in a step."""

    req_idx: int
    rank: int
    start: int  # the index of the first among the rank's tokens
    positions: range


@dataclass(frozen=True)
class PackedStep:
    packed: np.ndarray
    batch: Batch  # views of `packed`
    size: StepSize
    request_ids: list[str]  # in the plan's order, as are the next two
    req_indices: np.ndarray
    tokens: np.ndarray
    chunks: list[Chunk]
    # What the results need of the request table, which later steps change.
    scored_chunks: dict[str, list[ScoredChunk]]  # by program
    logprob_token_ids: dict[int, Sequence[int]]  # by a request's index in the plan
    routings: dict[int, Routing]  # by request index

    @property
    def max_num_seqs(self) -> int:
        return self.batch.req_indices.shape[1]


def pack(table: RequestTable, plan: StepPlan) -> PackedStep:
    packed = np.zeros(packed_length(table.deployment), np.int32)
    batch = Batch.view(packed, table.deployment)
    batch.sampling_metadata[:] = table.sampling_metadata
    _add_pages(table, batch, plan.new_pages)
    req_indices = np.fromiter(map(table.req_idx_of.__getitem__, plan.scheduled), np.int32)
    tokens = np.fromiter(plan.scheduled.values(), np.int32)
    lent = np.zeros(table.deployment.total_seqs, np.int32)
    for request_id, slices in plan.slices.items():
        req_idx = table.req_idx_of[request_id]
        lent[req_idx] = _place_slices(table, batch, req_idx, slices)
    chunks = _add_sequences(table, batch, req_indices, tokens, lent[req_indices])
    ends = batch.starts[:, -1].copy()
    for request_id in plan.slices:
        chunks += _add_lent_slices(table, batch, table.req_idx_of[request_id], ends)
    splits = bool(plan.slices)
    size = StepSize(table.deployment.bucket_for(ends.max(), split=splits), splits)
    scored: dict[str, list[ScoredChunk]] = {}
    for req_idx, rank, start, positions in chunks:
        for program, scores in table.prompt_scores[req_idx].items():
            scored.setdefault(program, []).append(ScoredChunk(scores, rank, start, positions))
    named = table.logprob_token_ids
    by_seq = {seq: named[i] for seq, i in enumerate(req_indices.tolist()) if i in named} if named else {}
    request_ids = list(plan.scheduled)
    return PackedStep(
        packed, batch, size, request_ids, req_indices, tokens, chunks, scored, by_seq, dict(table.routings)
    )


def _place_slices(table: RequestTable, batch: Batch, req_idx: int, slices: Sequence[int]) -> int:
    """Return the tokens that other ranks compute, which come before the owner's."""
    owner = req_idx // table.deployment.max_num_seqs
    group = table.deployment.group_of(owner)
    batch.slices.slice_tokens[group] = slices
    batch.slices.slice_owner[group] = owner
    order = [*(rank for rank in group if rank != owner), owner]
    tokens = batch.slices.slice_tokens[order]
    batch.slices.slice_context[order] = table.prefilled[req_idx] + tokens.cumsum() - tokens
    return tokens[:-1].sum()


def _add_lent_slices(table: RequestTable, batch: Batch, req_idx: int, ends: np.ndarray) -> list[Chunk]:
    """Each follows its rank's own tokens, and moves that rank's entry in `ends`."""
    owner = req_idx // table.deployment.max_num_seqs
    chunks = []
    for rank in table.deployment.group_of(owner):
        tokens, context, _ = (int(field[rank]) for field in batch.slices)
        if tokens and rank != owner:
            chunks.append(_add_prefill(table, batch, req_idx, rank, int(ends[rank]), tokens, context))
            ends[rank] += tokens
    return chunks


def _add_sequences(
    table: RequestTable, batch: Batch, req_indices: np.ndarray, tokens: np.ndarray, lent: np.ndarray
) -> list[Chunk]:
    """On each rank the decodes come first, then the prefills, and last what is left of a split chunk."""
    is_prefill = table.prefilled[req_indices] < table.prefill_length[req_indices]
    order = np.lexsort((lent, is_prefill, req_indices // table.deployment.max_num_seqs))
    req_indices, tokens, lent, is_prefill = (column[order] for column in (req_indices, tokens, lent, is_prefill))
    lengths = tokens - lent
    contexts = (table.prefilled[req_indices] + lent) * is_prefill
    ranks, indices_in_rank = np.divmod(req_indices, table.deployment.max_num_seqs)
    seqs = np.arange(len(ranks)) - np.searchsorted(ranks, ranks)

    batch.starts[ranks, seqs + 1] = lengths
    np.cumsum(batch.starts, axis=1, out=batch.starts)
    batch.req_indices[ranks, seqs] = indices_in_rank
    batch.num_seqs[:] = np.bincount(ranks, minlength=table.deployment.ranks)
    batch.num_decodes[:] = np.bincount(ranks[~is_prefill], minlength=table.deployment.ranks)
    batch.prefill_context[ranks, seqs] = contexts
    for by_sequence, by_request in zip(batch.state_orders, table.state_orders, strict=True):
        by_sequence[ranks, seqs] = by_request[req_indices]
    batch.room[ranks, seqs] = table.page_count[req_indices] * table.deployment.paged.page_tokens

    columns = np.stack([req_indices, ranks, batch.starts[ranks, seqs], lengths, contexts])
    _add_decodes(table, batch, *columns[:-1, ~is_prefill])
    return [_add_prefill(table, batch, *prefill) for prefill in columns[:, is_prefill].T.tolist()]


def _add_decodes(table: RequestTable, batch: Batch, *columns: np.ndarray) -> None:
    req_indices, ranks, starts, lengths = columns
    batch.sample_index[req_indices] = starts
    batch.samples[req_indices] = lengths
    seq, offset = np.nonzero(np.arange(table.deployment.decode_tokens) < lengths[:, None])
    for ids in (batch.token_ids, batch.following_ids):
        if ids.size:
            ids[ranks[seq], starts[seq] + offset] = ~(req_indices[seq] * table.deployment.decode_tokens + offset)
    if table.deployment.lora:
        batch.adapter_slots[ranks[seq], starts[seq] + offset] = table.adapter_slot[req_indices[seq]]
    if table.shifts:
        batch.shifts[ranks[seq], :, starts[seq] + offset] = table.decode_shift[req_indices[seq], None]


def _add_prefill(
    table: RequestTable, batch: Batch, req_idx: int, rank: int, start: int, length: int, first: int
) -> Chunk:
    """Put `length` of a prompt's tokens, from position `first`, among a rank's tokens from index `start`."""
    end = first + length
    tokens = slice(start, start + length)
    inputs = table.token_ids[req_idx][first : end + 1].copy()  # and the one after, if the prompt goes on
    if req_idx in table.mm_items:
        owner = req_idx // table.deployment.max_num_seqs
        table.encoder_cache.fill_in(inputs, table.mm_items[req_idx], rank=owner, first=first, needed=length)
        batch.shifts[rank, :, tokens] = table.shifts[req_idx][:, first:end]
    batch.token_ids[rank, tokens] = inputs[:length]
    if table.deployment.lora:
        batch.adapter_slots[rank, tokens] = table.adapter_slot[req_idx]
    if end == table.prefill_length[req_idx]:
        batch.sample_index[req_idx] = tokens.stop - 1
        batch.samples[req_idx] = 1
        batch.prefill_end[req_idx] = end
    if batch.following_ids.size:
        first_sample = ~(req_idx * table.deployment.decode_tokens)
        batch.following_ids[rank, tokens] = np.append(inputs[1:], first_sample)[:length]
    return Chunk(req_idx, rank, start, range(first, end))


def _add_pages(table: RequestTable, batch: Batch, new_pages: Mapping[str, Sequence[int]]) -> None:
    batch.new_pages[:, :, 0] = table.deployment.max_num_seqs
    used = [0] * table.deployment.ranks
    for request_id, pages in new_pages.items():
        req_idx = table.req_idx_of[request_id]
        rank, index_in_rank = divmod(req_idx, table.deployment.max_num_seqs)
        for column, page in enumerate(pages, start=table.page_count[req_idx] - len(pages)):
            batch.new_pages[rank, used[rank]] = index_in_rank, column, page
            used[rank] += 1
