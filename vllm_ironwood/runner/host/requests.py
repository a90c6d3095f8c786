"""The host's record of running requests. A request index, `req_idx`, points into these arrays and the devices' too."""

from collections.abc import Sequence

import numpy as np

from vllm_ironwood.kernels import NULL_STATE_SLOT
from vllm_ironwood.runner.device.sampling.metadata import METADATA_FIELDS, pack_metadata
from vllm_ironwood.runner.host.encoder_cache import EncoderCache, position_shifts
from vllm_ironwood.runner.host.prompt_logprobs import PromptScores
from vllm_ironwood.runner.plan import MultimodalItem, NewRequest, StepPlan
from vllm_ironwood.specs import Deployment
from vllm_ironwood.state_cache.writes import StateOrder


class RequestTable:
    def __init__(self, deployment: Deployment) -> None:
        total = deployment.total_seqs
        self.deployment = deployment
        self.req_idx_of: dict[str, int] = {}
        self._free_by_rank = np.arange(total).reshape(deployment.ranks, -1).tolist()
        self.token_ids: dict[int, np.ndarray] = {}  # those to prefill; later ones stay on the devices
        self.prompt_scores: dict[int, PromptScores] = {}
        self.encoder_cache = EncoderCache(deployment)
        self.mm_items: dict[int, Sequence[MultimodalItem]] = {}
        self.shifts: dict[int, np.ndarray] = {}  # of the requests that have multimodal items
        self.decode_shift = np.zeros(total, np.int32)
        self.prefill_length = np.zeros(total, np.int32)
        self.prefilled = np.zeros(total, np.int32)  # once the launched steps are done
        self.state_orders = np.zeros((len(StateOrder._fields), total), np.int32)
        self.page_count = np.zeros(total, np.int32)
        self.wants_logprobs = np.zeros(total, bool)
        self.sampling_metadata = np.zeros((METADATA_FIELDS, total), np.int32)

    def update(self, plan: StepPlan) -> None:
        """Before the plan is packed."""
        for request_id in plan.released:
            self._release(request_id)
        for request in plan.admitted:
            self._admit(request)
        for request_id, order in plan.state_orders.items():
            self.state_orders[:, self.req_idx_of[request_id]] = order
        for request_id, pages in plan.new_pages.items():
            self.page_count[self.req_idx_of[request_id]] += len(pages)

    def advance(self, req_indices: np.ndarray, tokens: np.ndarray) -> None:
        """These requests have had a step of this many tokens each."""
        self.prefilled[req_indices] = np.minimum(self.prefilled[req_indices] + tokens, self.prefill_length[req_indices])
        StateOrder(*self.state_orders).first_slot[req_indices] = NULL_STATE_SLOT

    def _admit(self, request: NewRequest) -> None:
        req_idx = self.req_idx_of[request.id] = self._free_by_rank[request.rank].pop()
        self.token_ids[req_idx] = np.array(request.token_ids, np.int32)
        self.prefill_length[req_idx] = len(request.token_ids)
        self.prefilled[req_idx] = request.cached_tokens
        self.page_count[req_idx] = len(request.cached_pages)
        self.wants_logprobs[req_idx] = request.sampling.wants_logprobs
        self.sampling_metadata[:, req_idx] = pack_metadata(request.sampling, request.prompt_length)
        # A request that has generated anything got its prompt's logprobs before it was preempted.
        if request.sampling.prompt_logprobs is not None and len(request.token_ids) == request.prompt_length:
            self.prompt_scores[req_idx] = PromptScores(request, self.token_ids[req_idx])
        self.decode_shift[req_idx] = 0
        if request.mm_items and (vision := self.deployment.model.vision):
            self.mm_items[req_idx] = request.mm_items
            self.shifts[req_idx] = position_shifts(request.mm_items, tokens=len(request.token_ids), merge=vision.merge)
            self.decode_shift[req_idx] = self.shifts[req_idx][0, -1]

    def _release(self, request_id: str) -> None:
        """A request that ends while it waits has no index to give up."""
        req_idx = self.req_idx_of.pop(request_id, None)
        if req_idx is not None:
            for by_request in (self.token_ids, self.prompt_scores, self.mm_items, self.shifts):
                by_request.pop(req_idx, None)
            self._free_by_rank[req_idx // self.deployment.max_num_seqs].append(req_idx)
