"""vLLM's scheduler, with the private methods and attributes that we override turned into named hooks."""

import heapq
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from vllm.utils.math_utils import cdiv
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import CachedRequestData
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_ironwood.plugin.internals.checks import require

require(Scheduler, "_get_local_prefix_cache_hit", "_spec_decode_step_blocks", "_mamba_block_aligned_split")
require(Scheduler, "_handle_blocked_waiting_request", "_holds_kv_blocks", "_unreserve_parked")
require(Scheduler, "_build_kv_connector_meta", "_make_cached_request_data", "_effective_long_prefill_threshold")
require(Scheduler, "need_mamba_block_aligned_split", "defer_block_free", "model_uses_mrope", "kv_cache_manager")
require(Scheduler, "max_num_encoder_input_tokens", "encoder_cache_manager", "max_num_scheduled_tokens")
require(Scheduler, "_can_start_waiting", "kv_holding_waiting", "async_kv_waiting", "max_num_active_reqs")

MOST_WAITING_SEEN = 64  # of a rank's queue, in the forecast of a step


class Hit(NamedTuple):
    tokens: int  # whose cached pages the request takes
    load_end: int  # where a load that follows them ends, or 0
    shared_prefix: int  # the end of a longer prefix that was seen before, or 0


class HookedScheduler(Scheduler):
    def __init__(self, *args: Any, encoder_cache_tokens: int, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.max_num_encoder_input_tokens = encoder_cache_tokens
        self.encoder_cache_manager = EncoderCacheManager(encoder_cache_tokens)
        self.model_uses_mrope = True  # vLLM then sends the grid even of an image that a cached prefix covers
        self.need_mamba_block_aligned_split = True  # vLLM then asks for the size of every chunk
        self.defer_block_free = False  # a load is launched after the steps that may still write its pages

    @abstractmethod
    def choose_hit(self, request: Request, paged_tokens: int) -> Hit:
        """The rank has cached the pages of the request's first `paged_tokens`."""

    @abstractmethod
    def chunk_tokens(self, request: Request, start: int, most: int) -> int:
        """How many of a prompt's tokens to compute in this step."""

    @abstractmethod
    def must_wait(self, request: Request) -> bool:
        """Whether to pass over a waiting request."""

    @abstractmethod
    def lacks_adapter(self, request: Request) -> bool:
        """Likewise, but even for one that holds pages."""

    @property
    def is_by_priority(self) -> bool:
        return self.policy == SchedulingPolicy.PRIORITY

    def long_prefill_threshold(self) -> int:
        return self._effective_long_prefill_threshold(sum(self.get_request_counts()))

    def next_prefills(self) -> Iterator[Request]:
        """The running prefills, and then the waiting requests that could start, in the order of `schedule`."""
        yield from (request for request in self.running if request.is_prefill_chunk)
        if self.pause_state != PauseState.UNPAUSED:
            return
        others = heapq.merge(
            self.waiting, self.async_kv_waiting, key=None if self.is_by_priority else attrgetter("arrival_time")
        )
        waiting = itertools.islice(itertools.chain(self.kv_holding_waiting, others), MOST_WAITING_SEEN)
        unblocked = (request for request in waiting if not (self.must_wait(request) or self.lacks_adapter(request)))
        ready = filter(self._can_start_waiting, unblocked)
        yield from itertools.islice(ready, max(self.max_num_active_reqs - len(self.running), 0))

    @contextmanager
    def more_tokens(self, tokens: int) -> Iterator[None]:
        """Raise the limits of a step by the tokens that other ranks will compute."""
        self.max_num_scheduled_tokens += tokens
        self.scheduler_config.max_num_batched_tokens += tokens
        try:
            yield
        finally:
            self.max_num_scheduled_tokens -= tokens
            self.scheduler_config.max_num_batched_tokens -= tokens

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        blocks, paged_tokens, _ = self.kv_cache_manager.get_computed_blocks(request, max_cache_hit_length)
        hit = self.choose_hit(request, paged_tokens)
        if hit.load_end:
            # vLLM keeps this many pages free beside the load. With fewer than the rest of the prompt needs, two loads
            # could wait for each other; with vLLM's own number, one that needs the whole pool would never start.
            end = min(request.num_tokens + self.num_lookahead_tokens, self.max_model_len)
            self._spec_decode_step_blocks = cdiv(end, self.block_size) - cdiv(hit.load_end, self.block_size)
        return self.kv_cache_manager.truncate_computed_blocks(blocks, hit.tokens), hit.tokens, hit.shared_prefix, False

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, num_new_local_computed_tokens: int = 0, *_: int
    ) -> int:
        if not request.is_prefill_chunk and request.status == RequestStatus.RUNNING:
            return num_new_tokens
        return self.chunk_tokens(request, request.num_computed_tokens + num_new_local_computed_tokens, num_new_tokens)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if not self._holds_kv_blocks(request):
            must_wait = self.must_wait(request) or self.lacks_adapter(request)
            return not must_wait and super()._handle_blocked_waiting_request(request)
        is_ready = super()._handle_blocked_waiting_request(request)
        if not self._holds_kv_blocks(request):
            # Its load failed. vLLM would leave it ahead of those that hold pages, with pages reserved that even its own
            # next load could not have. Skipped, it goes back among the other waiting requests.
            self._unreserve_parked(request)
            return False
        return is_ready and not self.lacks_adapter(request)

    def _build_kv_connector_meta(self, *_: Any) -> None:
        """Left to the caller of `schedule`, once the step's state checkpoints are known."""

    def _make_cached_request_data(
        self,
        running_reqs: list[Request],
        num_scheduled_tokens: dict[str, int],
        spec_decode_tokens: dict[str, list[int]],
        req_to_new_blocks: dict[str, KVCacheBlocks],
        iteration_details: Any = None,
    ) -> CachedRequestData:
        """Our worker counts tokens itself, so it is told only of the requests that got new blocks."""
        nothing = self.kv_cache_manager.empty_kv_cache_blocks
        grown = [request for request in running_reqs if req_to_new_blocks[request.request_id] is not nothing]
        return super()._make_cached_request_data(grown, num_scheduled_tokens, spec_decode_tokens, req_to_new_blocks)
