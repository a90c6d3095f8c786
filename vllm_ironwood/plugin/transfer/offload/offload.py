"""One rank's use of host memory.

A state is copied there as soon as it is cached, with the pages before it that are not there yet. So eviction from the
devices costs nothing, and any rank can restore the prefix from then on.
"""

from vllm.v1.request import Request

from vllm_ironwood.plugin.transfer.jobs import Jobs
from vllm_ironwood.plugin.transfer.metrics import NOT_STORED, Counts
from vllm_ironwood.plugin.transfer.offload.host_index import HostIndex, Stored, prefix_of
from vllm_ironwood.plugin.transfer.orders import Restore, Store
from vllm_ironwood.state_cache.cache import Checkpoint

MOST_STORES = 8  # under way. Each pins a state slot, so where copying cannot keep up, prefixes are left out


class Offload:
    def __init__(self, index: HostIndex, jobs: Jobs, counts: Counts, *, block_tokens: int) -> None:
        self._index = index
        self._jobs = jobs
        self._counts = counts
        self._block_tokens = block_tokens
        self.stores = 0  # under way

    def look_up(self, request: Request) -> tuple[int, int]:
        """The tokens that can be restored, and those whose pages are in host memory."""
        blocks = request.get_max_cache_hit_length() // self._block_tokens
        restorable, pages = self._index.look_up(request.block_hashes[:blocks])
        return restorable * self._block_tokens, pages * self._block_tokens

    def keep(self, request: Request, checkpoint: Checkpoint) -> None:
        blocks = checkpoint.position // self._block_tokens
        prefix = prefix_of(request, blocks)
        missing = self._index.missing(prefix)
        if (missing and self.stores >= MOST_STORES) or not self._index.hold(prefix):
            self._counts.add_loss(NOT_STORED)
            return
        if not missing:
            self._index.release(prefix)  # it now counts as just used
            return

        def at_end() -> None:
            self.stores -= 1
            self._index.mark_written(Stored(request, pages))
            self._index.release(prefix)

        self.stores += 1
        pages = range(len(prefix) - len(missing), blocks)
        store = Store(self._jobs.new_name(), self._jobs.block_ids(request, pages, checkpoint.slot), missing)
        self._jobs.order(store, self._jobs.pin(request, blocks, checkpoint.slot), at_end)

    def restore(self, request: Request, pages: range, state_slot: int) -> None:
        prefix = prefix_of(request, pages.stop)
        self._index.hold(prefix)
        restore = Restore(request.request_id, self._jobs.block_ids(request, pages, state_slot), prefix[pages.start :])
        self._jobs.order(restore, lambda: self._index.release(prefix))
