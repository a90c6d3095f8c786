"""Two pools per rank, where vLLM would have one: its own holds the pages, and `state_cache/` the recurrent states.

In a single pool a page must be as large as a state, which for the 397B means pages of 4,224 tokens.
"""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

from vllm_ironwood.plugin.internals.cache_config import WorkerParams


class StateGroup(SingleTypeKVCacheManager):
    """The manager of the recurrent layers' cache group. To vLLM they take no blocks, and never limit a hit."""

    Params = WorkerParams
    zeroes_new_blocks = False

    @classmethod
    def prefix_cacheable(cls, config: Any) -> bool:
        return False

    @classmethod
    def find_longest_cache_hit(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("vLLM looks up no group that is not prefix-cacheable.")

    @classmethod
    def max_allocated_blocks_per_request(cls, *_: Any) -> int:
        return 0

    def get_num_blocks_to_allocate(self, *_: Any, **__: Any) -> int:
        return 0

    def allocate_external_computed_blocks(self, *_: Any, **__: Any) -> None:
        pass

    def allocate_new_blocks(self, *_: Any) -> list:
        return []
