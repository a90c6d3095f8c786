"""What the forward pass keeps on the devices between steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from vllm_ironwood.kernels.attention.cache import PagedCache
from vllm_ironwood.kernels.gated_delta.cache import RecurrentCache
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.runner.device.state_writes import LastWrites
from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.deployment import Deployment


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Caches:
    """The devices' arrays lie end to end on the first axis, so inside `shard_map` each has just its layout's shape."""

    states: RecurrentCache
    pages: PagedCache
    page_table: Array  # i32[seats, columns]
    cursors: LastWrites
    encoder_cache: Array | None  # [rows, hidden]: see `gallery.py`

    @classmethod
    def abstract(cls, deployment: Deployment, mesh: Mesh, *, pages: int, state_slots: int) -> "Caches":
        each = partial(on_each_device, shapes=Shapes(deployment, mesh))
        states = deployment.recurrent.state_slot_arrays(state_slots) | deployment.recurrent.request_arrays(
            deployment.max_num_seqs
        )
        encoder_cache = ArraySpec(
            (deployment.encoder_cache_size // deployment.devices, deployment.model.hidden), deployment.dtype
        )
        return cls(
            states=RecurrentCache(**jax.tree.map(each, states)),
            pages=PagedCache(**jax.tree.map(each, deployment.paged.arrays(pages)), codec=deployment.paged.codec),
            page_table=each(ArraySpec((deployment.max_num_seqs, deployment.page_table_columns), "int32")),
            cursors=LastWrites(*[each(ArraySpec((deployment.max_num_seqs,), "int32"))] * 2),
            encoder_cache=each(encoder_cache) if deployment.model.vision else None,
        )


def on_each_device(spec: ArraySpec, shapes: Shapes) -> Any:
    first, *rest = spec.shape
    return shapes.array(shapes.deployment.devices * first, *rest, dtype=spec.dtype, split=0)
