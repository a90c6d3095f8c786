"""What the forward pass keeps on the devices between steps."""

from dataclasses import dataclass
from functools import partial

import jax
from jax import Array
from jax.sharding import Mesh

from vllm_ironwood.kernels import PagedCache, RecurrentCache
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.specs import ArraySpec, Deployment
from vllm_ironwood.state_cache.writes import LastWrite


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Caches:
    """The devices' arrays lie end to end on the first axis, so inside `shard_map` each has just its layout's shape."""

    states: RecurrentCache
    pages: PagedCache
    page_table: Array  # i32[max_num_seqs, columns]
    last_writes: LastWrite
    encoder_cache: Array | None  # [tokens, hidden]: see `host/encoder_cache.py`

    @classmethod
    def abstract(cls, deployment: Deployment, mesh: Mesh, *, pages: int, state_slots: int) -> "Caches":
        each = partial(Shapes(deployment, mesh).from_shard, split=0)
        recurrent = deployment.recurrent
        states = recurrent.state_slot_arrays(state_slots) | recurrent.request_arrays(deployment.max_num_seqs)
        encoder_tokens = deployment.encoder_cache_size // deployment.devices
        encoder_cache = ArraySpec((encoder_tokens, deployment.model.hidden), deployment.dtype)
        return cls(
            states=RecurrentCache(**jax.tree.map(each, states)),
            pages=PagedCache(**jax.tree.map(each, deployment.paged.arrays(pages)), codec=deployment.paged.codec),
            page_table=each(ArraySpec((deployment.max_num_seqs, deployment.page_table_columns), "int32")),
            last_writes=LastWrite(*[each(ArraySpec((deployment.max_num_seqs,), "int32"))] * 2),
            encoder_cache=each(encoder_cache) if deployment.model.vision else None,
        )
