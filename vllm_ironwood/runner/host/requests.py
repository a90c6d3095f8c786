"""The host's record of running requests. A request index, `req_idx`, points into these arrays and the devices' too."""

from collections.abc import Sequence

import numpy as np

from vllm_ironwood.kernels import NULL_STATE_SLOT
from vllm_ironwood.runner.device.sampling.metadata import METADATA_FIELDS, pack_metadata
from vllm_ironwood.runner.host.adapter_slots import AdapterSlots
from vllm_ironwood.runner.host.encoder_cache import EncoderCache, position_shifts
from vllm_ironwood.runner.host.prompt_logprobs import PromptScores
from vllm_ironwood.runner.host.routed_experts import RoutedExperts, Routing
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
        self.prompt_scores: dict[int, dict[str, PromptScores]] = {}
        self.logprob_token_ids: dict[int, Sequence[int]] = {}  # of the requests that name any
        self._routed_experts = RoutedExperts(deployment) if deployment.returns_routed_experts else None
        self.routings: dict[int, Routing] = {}
        self.adapters = AdapterSlots(deployment.lora.slots if deployment.lora else 0)
        self.adapter_slot = np.zeros(total, np.int32)
        self.encoder_cache = EncoderCache(deployment)
        self.mm_items: dict[int, Sequence[MultimodalItem]] = {}
        self.shifts: dict[int, np.ndarray] = {}  # of the requests that have multimodal items
        self.decode_shift = np.zeros(total, np.int32)
        self.prefill_length = np.zeros(total, np.int32)
        self.prefilled = np.zeros(total, np.int32)  # once the launched steps are done
        self.state_orders = np.zeros((len(StateOrder._fields), total), np.int32)
        self.page_count = np.zeros(total, np.int32)
        self.wants_logprobs = np.zeros(total, bool)
        self.has_budget = np.zeros(total, bool)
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
            req_idx = self.req_idx_of[request_id]
            self.page_count[req_idx] += len(pages)
            if routing := self.routings.get(req_idx):
                routing.pages += pages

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
        self.has_budget[req_idx] = request.sampling.thinking_budget is not None
        self.sampling_metadata[:, req_idx] = pack_metadata(request.sampling, request.prompt_length)
        self.prompt_scores[req_idx] = PromptScores.wanted_by(request)
        if request.sampling.logprob_token_ids:
            self.logprob_token_ids[req_idx] = request.sampling.logprob_token_ids
        if self._routed_experts:
            self.routings[req_idx] = self._routed_experts.follow(request)
        if request.adapter:
            self.adapter_slot[req_idx] = self.adapters.place(request.adapter, in_use=self.adapter_slot)
        self.decode_shift[req_idx] = 0
        if request.mm_items and (vision := self.deployment.model.vision):
            self.mm_items[req_idx] = request.mm_items
            self.shifts[req_idx] = position_shifts(request.mm_items, tokens=len(request.token_ids), merge=vision.merge)
            self.decode_shift[req_idx] = self.shifts[req_idx][0, -1]

    def _release(self, request_id: str) -> None:
        """A request that ends while it waits has no index to give up."""
        req_idx = self.req_idx_of.pop(request_id, None)
        if req_idx is not None:
            for by_request in (self.token_ids, self.mm_items, self.shifts):
                by_request.pop(req_idx, None)
            for wanted in (self.prompt_scores, self.logprob_token_ids, self.routings):
                wanted.pop(req_idx, None)
            self.adapter_slot[req_idx] = 0
            self._free_by_rank[req_idx // self.deployment.max_num_seqs].append(req_idx)
