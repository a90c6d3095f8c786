"""The host's record of running requests. Each has a seat, which indexes these arrays and its state on the devices."""

from collections.abc import Mapping, Sequence

import numpy as np

from vllm_ironwood.runner.device.sampling.metadata import METADATA_FIELDS, pack_metadata
from vllm_ironwood.runner.host.encoder_cache import EncoderCache, position_shifts
from vllm_ironwood.runner.host.prompt_logprobs import PromptScores
from vllm_ironwood.runner.plan import MultimodalItem, NewRequest, StateCheckpoint
from vllm_ironwood.specs.deployment import Deployment


class RequestTable:
    def __init__(self, deployment: Deployment) -> None:
        seats, count = deployment.max_num_seqs, deployment.total_seqs
        self.deployment = deployment
        self.req_idx_of: dict[str, int] = {}
        self._free_seats = [list(range(first, first + seats)) for first in range(0, count, seats)]
        self.token_ids: dict[int, np.ndarray] = {}  # those to prefill; later ones stay on the devices
        self.prompt_scores: dict[int, PromptScores] = {}
        self.encoder_cache = EncoderCache(deployment)
        self.mm_items: dict[int, Sequence[MultimodalItem]] = {}
        self.shifts: dict[int, np.ndarray] = {}  # of the seats that have pictures
        self.decode_shift = np.zeros(count, np.int32)
        self.prefill_length = np.zeros(count, np.int32)
        self.prefilled = np.zeros(count, np.int32)  # once the launched steps are done
        self.own_slot = np.zeros(count, np.int32)
        self.first_slot = np.zeros(count, np.int32)  # until its first step is packed
        self.snapshot = np.zeros((count, 2), np.int32)  # the latest that was asked for
        self.page_count = np.zeros(count, np.int32)
        self.wants_logprobs = np.zeros(count, bool)
        self.sampling_metadata = np.zeros((METADATA_FIELDS, count), np.int32)

    def admit(self, request: NewRequest) -> int:
        """Return the request's seat."""
        req_idx = self.req_idx_of[request.id] = self._free_seats[request.rank].pop()
        self.token_ids[req_idx] = np.array(request.token_ids, np.int32)
        self.prefill_length[req_idx] = len(request.token_ids)
        self.page_count[req_idx], self.snapshot[req_idx] = len(request.cached_pages), 0
        self.prefilled[req_idx] = request.cached_tokens
        self.own_slot[req_idx], self.first_slot[req_idx] = request.slot, request.cached_slot or request.slot
        self.wants_logprobs[req_idx] = request.sampling.wants_logprobs
        self.sampling_metadata[:, req_idx] = pack_metadata(request.sampling, request.prompt_length)
        # A request that has generated anything got its prompt's logprobs before it was preempted.
        if request.sampling.prompt_logprobs is not None and len(request.token_ids) == request.prompt_length:
            self.prompt_scores[req_idx] = PromptScores(request, self.token_ids[req_idx])
        self.decode_shift[req_idx] = 0
        if request.mm_items and (vision := self.deployment.model.vision):
            shifts = position_shifts(request.mm_items, tokens=len(request.token_ids), merge=vision.merge)
            self.mm_items[req_idx], self.shifts[req_idx], self.decode_shift[req_idx] = (
                request.mm_items,
                shifts,
                shifts[0, -1],
            )
        return req_idx

    def order_snapshots(self, snapshots: Mapping[str, StateCheckpoint]) -> None:
        for request_id, snapshot in snapshots.items():
            self.snapshot[self.req_idx_of[request_id]] = snapshot

    def release(self, request_id: str) -> None:
        """A request that ends while it waits has no seat to give up."""
        req_idx = self.req_idx_of.pop(request_id, None)
        if req_idx is not None:
            del self.token_ids[req_idx]
            for by_request in (self.prompt_scores, self.mm_items, self.shifts):
                by_request.pop(req_idx, None)
            self._free_seats[req_idx // self.deployment.max_num_seqs].append(req_idx)
