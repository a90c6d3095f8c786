"""The experts that each token was routed to, kept on the host by page, so that a cached prefix has its routing too.

Steps are recorded in the order in which they ran. A page here therefore holds what its keys and values came from.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vllm_ironwood.runner.plan import NewRequest
from vllm_ironwood.specs import Deployment


@dataclass
class Routing:
    """One request's."""

    page_tokens: int
    pool: dict[int, np.ndarray]  # its rank's: [page_tokens, layers, top_k] for each page that was ever used
    computed: int  # the tokens that are recorded
    returned: int  # the tokens whose routing the client has, or does not want
    pages: list[int] = field(default_factory=list)

    def record(self, expert_ids: np.ndarray, *, start: int) -> None:
        done = 0
        for part in self._parts(start, start + len(expert_ids)):
            part[:] = expert_ids[done : done + len(part)].reshape(part.shape)
            done += len(part)
        self.computed = max(self.computed, start + done)

    def take(self) -> np.ndarray:
        """What is recorded and not yet returned."""
        parts = list(self._parts(self.returned, self.computed))
        self.returned = self.computed
        return np.concatenate(parts or [self.pool[self.pages[0]][:0]])

    def _parts(self, start: int, end: int) -> Iterator[np.ndarray]:
        for first in range(start - start % self.page_tokens, end, self.page_tokens):
            yield self.pool[self.pages[first // self.page_tokens]][max(start - first, 0) : end - first]


class RoutedExperts:
    def __init__(self, deployment: Deployment) -> None:
        assert deployment.model.experts
        self._page_tokens = deployment.paged.page_tokens
        shape = self._page_tokens, deployment.model.layers, deployment.model.experts.top_k
        self._pools: Sequence[dict[int, np.ndarray]] = [
            defaultdict(lambda: np.zeros(shape, deployment.expert_id_dtype)) for _ in range(deployment.ranks)
        ]

    def follow(self, request: NewRequest) -> Routing:
        """A request that was preempted has had the routing of all but its last token."""
        is_resumed = len(request.token_ids) > request.prompt_length
        returned = len(request.token_ids) - 1 if is_resumed else request.sampling.routed_experts_start
        pool = self._pools[request.rank]
        return Routing(self._page_tokens, pool, request.cached_tokens, returned, list(request.cached_pages))
