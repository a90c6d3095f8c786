"""The prefixes that one rank's unfinished prompts share. A prefill stops at the end of each, to checkpoint its state.

A request whose prefix another is about to compute waits for that leader, instead of computing the prefix again.
"""

from dataclasses import dataclass, field

from vllm_ironwood.state_cache.request import Request, confirmed_tokens


@dataclass
class _Prompt:
    expected_hit: int
    leader: Request | None  # the request that is to compute that much
    shared_ends: set[int] = field(default_factory=set)  # of the prefixes that its own followers wait for


class SharedPrefixes:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._prompts: dict[Request, _Prompt] = {}
        self._first_with: dict[bytes, Request] = {}

    def expected_hit(self, request: Request, *, cached: int, limit: int) -> tuple[int, Request | None]:
        """The tokens, from `cached` to `limit`, that a new request would not compute, and the leader to wait for."""
        most_blocks = min(limit // self._block_tokens, len(request.block_hashes))
        for blocks in range(most_blocks, cached // self._block_tokens, -1):
            leader = self._first_with.get(request.block_hashes[blocks - 1])
            shared = blocks * self._block_tokens
            if leader and confirmed_tokens(leader) < shared and leader.priority <= request.priority:
                return shared, leader
        return cached, None

    def add(self, request: Request, expected_hit: int, leader: Request | None) -> None:
        self._prompts[request] = _Prompt(expected_hit, leader)
        if leader:
            self._prompts[leader].shared_ends.add(expected_hit)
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
        return confirmed_tokens(prompt.leader) < prompt.expected_hit

    def expected_start(self, request: Request) -> int:
        """Where a waiting request's prefill is likely to begin."""
        return prompt.expected_hit if (prompt := self._prompts.get(request)) else 0

    def checkpoint_positions(self, request: Request) -> set[int]:
        return {self._last_block_end(request), request.shared_prefix_boundary} | self.awaited_positions(request)

    def awaited_positions(self, request: Request) -> set[int]:
        return prompt.shared_ends if (prompt := self._prompts.get(request)) else set()

    def backlog(self) -> int:
        """The prompt tokens that this rank has yet to compute."""
        return sum(
            max(request.num_prompt_tokens - max(request.num_computed_tokens, prompt.expected_hit), 0)
            for request, prompt in self._prompts.items()
        )

    def _last_block_end(self, request: Request) -> int:
        """A hit leaves at least one token to compute."""
        return (request.num_tokens - 1) // self._block_tokens * self._block_tokens
