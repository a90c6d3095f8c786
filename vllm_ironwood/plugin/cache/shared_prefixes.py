"""Where one rank's prompts part from each other. A prefill stops there, so that its state can be kept for the others.

A request that shares blocks with a prompt that is still to be read waits for them, instead of computing them again.
"""

from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request


@dataclass
class _Prompt:
    """One that has not been read to its end."""

    expected_hit: int
    leader: Request | None  # the request that is to compute that much
    branches: set[int] = field(default_factory=set)  # where its own followers part from it


class Branches:
    def __init__(self, cache: KVCacheManager, block_tokens: int) -> None:
        self._cache, self._block_tokens = cache, block_tokens
        self._prompts: dict[Request, _Prompt] = {}
        self._first_with: dict[BlockHash, Request] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._prompts

    def expected_hit(self, request: Request) -> tuple[int, Request | None]:
        """The tokens that a new request would not compute here, and the request that it would wait for."""
        most = request.get_max_cache_hit_length()
        cached = min(self._cache.get_num_cached_tokens(request), most)
        for blocks in range(
            min(most // self._block_tokens, len(request.block_hashes)), cached // self._block_tokens, -1
        ):
            leader, shared = self._first_with.get(request.block_hashes[blocks - 1]), blocks * self._block_tokens
            if leader and done_tokens(leader) < shared and leader.priority <= request.priority:
                return shared, leader
        return cached, None

    def add(self, request: Request) -> None:
        hit, leader = self.expected_hit(request)
        self._prompts[request] = _Prompt(hit, leader)
        if leader:
            self._prompts[leader].branches.add(hit)
        for block_hash in request.block_hashes[: self._last_block_end(request) // self._block_tokens]:
            self._first_with.setdefault(block_hash, request)

    def remove(self, request: Request) -> None:
        if self._prompts.pop(request, None):
            for block_hash in request.block_hashes:
                if self._first_with.get(block_hash) is request:
                    del self._first_with[block_hash]

    def must_wait(self, request: Request) -> bool:
        prompt = self._prompts.get(request)
        if not prompt or not prompt.leader or prompt.leader not in self._prompts:
            return False
        return done_tokens(prompt.leader) < prompt.expected_hit

    def stops(self, request: Request) -> set[int]:
        """The second is where vLLM found the cached pages to end, with no state there."""
        stops = {self._last_block_end(request), request.shared_prefix_boundary}
        return stops | (prompt.branches if (prompt := self._prompts.get(request)) else set())

    def backlog(self) -> int:
        """The prompt tokens that this rank has yet to compute."""
        return sum(
            max(request.num_prompt_tokens - max(request.num_computed_tokens, prompt.expected_hit), 0)
            for request, prompt in self._prompts.items()
        )

    def _last_block_end(self, request: Request) -> int:
        """A hit leaves at least one token to compute."""
        return (request.num_tokens - 1) // self._block_tokens * self._block_tokens


def done_tokens(request: Request) -> int:
    """Those of steps that have ended. Only they are known to be sound, so only they are cached."""
    return request.num_computed_tokens - request.num_in_flight_tokens
