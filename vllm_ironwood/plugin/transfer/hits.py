"""One rank's cache hits, for the metrics. vLLM counts a load when it starts; here it counts once it has arrived.

A load that fails counts nowhere. If its prompt is then computed, that look-up is the request's only one.
"""

from dataclasses import dataclass

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.metrics.stats import PrefixCacheStats
from vllm.v1.request import Request

from vllm_ironwood.plugin.transfer.handover.params import PREFILL_HIT


@dataclass
class _Load:
    request: Request
    tokens: int
    source: CacheHitSource
    local_tokens: int = 0  # the rank's pages before it, which are of no use without the state that it brings


class Hits:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._external = PrefixCacheStats()
        self._loads: dict[str, _Load] = {}  # under way

    def start_load(self, request: Request, tokens: int, source: CacheHitSource) -> None:
        self._loads[request.request_id] = _Load(request, tokens, source)

    def count_look_up(self, request: Request, local_tokens: int) -> None:
        """vLLM reports it just after the start of the request's load, if there is one."""
        if load := self._loads.get(request.request_id):
            load.local_tokens = local_tokens
        else:
            self._count(request, local_tokens, {})

    def end_load(self, request_id: str, *, has_arrived: bool) -> None:
        load = self._loads.pop(request_id)
        if not has_arrived:
            return
        self._count(load.request, load.local_tokens, {load.source: load.tokens})
        if load.source == CacheHitSource.P2P and (hit := load.request.kv_transfer_params.get(PREFILL_HIT)) is not None:
            load.request.prefill_stats.num_cached_tokens = min(hit, load.local_tokens + load.tokens)

    def take_external(self, *, was_reset: bool) -> PrefixCacheStats:
        taken = self._external
        self._external = PrefixCacheStats()
        taken.reset = was_reset
        return taken

    def _count(self, request: Request, local_tokens: int, loaded: dict[CacheHitSource, int]) -> None:
        self._cache.record_prefix_cache_stats(request, local_tokens)
        self._external.record(
            num_tokens=request.num_tokens - local_tokens,
            num_hits=sum(loaded.values()),
            preempted=request.num_preemptions > 0,
            hits_by_source=loaded,
        )
