"""Packs a plan into the step's batch, and moves the request table past it. Decoding requests cost no Python each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_ironwood.kernels.gated_delta.cache import NULL_STATE_SLOT
from vllm_ironwood.runner.batch import Batch, packed_length
from vllm_ironwood.runner.host.prompt_logprobs import PromptChunk
from vllm_ironwood.runner.host.requests import RequestTable
from vllm_ironwood.runner.plan import StepPlan


@dataclass(frozen=True)
class PackedStep:
    packed: np.ndarray
    batch: Batch  # views of `packed`
    bucket: int
    request_ids: list[str]  # in the plan's order
    req_indices: np.ndarray  # likewise
    prompt_chunks: list[PromptChunk]


def pack(table: RequestTable, plan: StepPlan) -> PackedStep:
    deployment = table.deployment
    packed = np.zeros(packed_length(deployment), np.int32)
    batch = Batch.view(packed, deployment)
    batch.sampling_metadata[:] = table.sampling_metadata
    _add_pages(table, batch, plan.new_pages)

    planned_seats = np.fromiter(map(table.req_idx_of.__getitem__, plan.scheduled), np.int32)
    lengths = np.fromiter(plan.scheduled.values(), np.int32)
    prefills = table.prefilled[planned_seats] < table.prefill_length[planned_seats]
    order = np.lexsort((prefills, planned_seats // deployment.max_num_seqs))
    seats, lengths, prefills = planned_seats[order], lengths[order], prefills[order]
    ranks, own_seats = np.divmod(seats, deployment.max_num_seqs)
    rows = np.arange(len(seats)) - np.searchsorted(ranks, ranks)

    batch.starts[ranks, rows + 1] = lengths
    np.cumsum(batch.starts, axis=1, out=batch.starts)
    batch.req_indices[ranks, rows] = own_seats
    batch.num_seqs[:] = np.bincount(ranks, minlength=deployment.ranks)
    batch.num_decodes[:] = np.bincount(ranks[~prefills], minlength=deployment.ranks)
    batch.own_slots[ranks, rows], batch.first_slots[ranks, rows] = table.own_slot[seats], table.first_slot[seats]
    batch.snapshot_slots[ranks, rows], batch.snapshot_at[ranks, rows] = table.snapshot[seats].T
    batch.room[ranks, rows] = table.page_count[seats] * deployment.paged.page_tokens
    table.first_slot[seats] = NULL_STATE_SLOT

    columns = np.stack([seats, ranks, rows, batch.starts[ranks, rows], lengths])
    _add_decodes(table, batch, *columns[:, ~prefills])
    chunks = [_add_prefill(table, batch, *row) for row in columns[:, prefills].T.tolist()]
    most_tokens = batch.starts[:, -1].max()
    bucket = next(bucket for bucket in deployment.token_buckets if bucket >= most_tokens)
    return PackedStep(packed, batch, bucket, list(plan.scheduled), planned_seats, [chunk for chunk in chunks if chunk])


def _add_decodes(table: RequestTable, batch: Batch, *columns: np.ndarray) -> None:
    (seats, ranks, _, starts, lengths), decode_tokens = columns, table.deployment.decode_tokens
    batch.sample_index[seats], batch.samples[seats] = starts, lengths
    row, offset = np.nonzero(np.arange(decode_tokens) < lengths[:, None])
    for ids in (batch.token_ids, batch.following_ids):
        if ids.size:
            ids[ranks[row], starts[row] + offset] = ~(seats[row] * decode_tokens + offset)
    if table.shifts:
        batch.shifts[ranks[row], :, starts[row] + offset] = table.decode_shift[seats[row], None]


def _add_prefill(
    table: RequestTable, batch: Batch, req_idx: int, rank: int, row: int, start: int, length: int
) -> PromptChunk | None:
    first, tokens = int(table.prefilled[req_idx]), slice(start, start + length)
    token_ids, end = table.token_ids[req_idx], first + length
    batch.prefill_context[rank, row], table.prefilled[req_idx] = first, end
    inputs = token_ids[first : end + 1].copy()  # and the one after, if the prompt goes on
    if req_idx in table.mm_items:
        table.encoder_cache.fill_in(inputs, table.mm_items[req_idx], rank=rank, first=first, needed=length)
        batch.shifts[rank, :, tokens] = table.shifts[req_idx][:, first:end]
    batch.token_ids[rank, tokens] = inputs[:length]
    if end == len(token_ids):
        batch.sample_index[req_idx], batch.samples[req_idx], batch.prefill_end[req_idx] = tokens.stop - 1, 1, end
    if batch.following_ids.size:
        first_sample = ~(req_idx * table.deployment.decode_tokens)
        batch.following_ids[rank, tokens] = np.append(inputs[1:], first_sample)[:length]
    scores = table.prompt_scores.get(req_idx)
    return PromptChunk(scores, rank=rank, index=start, positions=range(first, end)) if scores else None


def _add_pages(table: RequestTable, batch: Batch, new_pages: Mapping[str, Sequence[int]]) -> None:
    seats = table.deployment.max_num_seqs
    batch.new_pages[:, :, 0] = seats
    used = [0] * table.deployment.ranks
    for request_id, pages in new_pages.items():
        req_idx = table.req_idx_of[request_id]
        rank, own_seat = divmod(req_idx, seats)
        for page in pages:
            batch.new_pages[rank, used[rank]] = own_seat, table.page_count[req_idx], page
            table.page_count[req_idx] += 1
            used[rank] += 1
