"""Streams a checkpoint to the devices.

While the devices transpose one batch of pieces and put it in its place, the host reads the next. It therefore holds at
most two batches, each of the size of one layer of one matrix.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.stages import Lowered
from tqdm import tqdm

from vllm_ironwood.checkpoint.convert import in_form_of, unpack_table
from vllm_ironwood.checkpoint.cuts import Cut
from vllm_ironwood.checkpoint.files import list_tensors
from vllm_ironwood.checkpoint.names import stored_formats
from vllm_ironwood.checkpoint.pieces import Piece, Wanted, cut_for, fields_of, plan_batches, stored_layer, stored_table
from vllm_ironwood.checkpoint.read import Shards, first_element, read_batches
from vllm_ironwood.checkpoint.storage import Storage
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.parallel.arrays import lower_zeros, partitions
from vllm_ironwood.parallel.compiling import Compile, Lower, lower_and_compile
from vllm_ironwood.specs.formats import Format
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.quantization import HEAD

CACHE_LINE_BYTES = 64


def load_weights(
    storage: Storage,
    model: ModelSpec,
    shapes: QwenWeights,
    *,
    show_progress: bool = True,
    compile: Compile = lower_and_compile,
) -> QwenWeights:
    """Fill `shapes`, from `QwenWeights.abstract`. A faulty checkpoint raises ValueError before any weight is read."""
    stored = list_tensors(storage)
    batches = plan_batches(stored, model, shapes)
    fields, structure = fields_of(shapes)
    programs = {name: compile(name, lower) for name, lower in loading_programs(model, shapes).items()}
    placers = {key: programs[name] for key, (name, _) in _placers(model, shapes).items()}
    weights = programs["zero_stacks"]()
    total = sum(piece.size_bytes for batch in batches for piece in batch)
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=not show_progress) as bar:
        for batch, arrays in zip(batches, read_batches(storage, stored, batches), strict=True):
            _place_batch(weights, batch, arrays, placers)
            bar.update(sum(piece.size_bytes for piece in batch))
        return jax.block_until_ready(jax.tree.unflatten(structure, [weights[path] for path in fields]))


def loading_programs(model: ModelSpec, shapes: QwenWeights) -> dict[str, Lower]:
    return {"zero_stacks": partial(lower_zeros, _stacks(shapes)), **dict(_placers(model, shapes).values())}


def _stacks(shapes: QwenWeights) -> dict[str, Matrix]:
    return {path: shape for path, shape in fields_of(shapes)[0].items() if isinstance(shape, Matrix)}


def _placers(model: ModelSpec, shapes: QwenWeights) -> dict[tuple[str, Format], tuple[str, Lower]]:
    """A named program for each field, and each format that it comes in. Like stacks share one, unless they are cut."""
    placers: dict[tuple[str, Format], tuple[str, Lower]] = {}
    formats = stored_formats(model, with_draft=shapes.draft is not None)
    for path, stack in _stacks(shapes).items():
        cut, shape = cut_for(path, stack, model), f"{'x'.join(map(str, stack.values.shape))}_{stack.values.dtype}"
        for format in formats[path]:
            name = f"place_{path if cut else shape}_{format.name.lower()}"
            placers[path, format] = name, partial(_lower_placing, stack, cut, format)
    if (format := model.quantization.held(HEAD)).group:
        placers["vocabulary.head", format] = "unpack_head", partial(_lower_unpacking, shapes.vocabulary.head, format)
    return placers


def _lower_unpacking(table: Any, format: Format) -> Lowered:
    unpack = jax.jit(partial(unpack_table, dtype=table.dtype), out_shardings=table.sharding)
    return unpack.lower(stored_table(table, format))


def _lower_placing(stack: Any, cut: Cut | None, format: Format) -> Lowered:
    stored = stored_layer(stack, cut, format)
    if cut is None:
        return place_layer.lower(stack, stored, 0)

    def place_share(stack: Matrix, stored: Matrix, layer: int) -> Matrix:
        return place_layer(stack, cut.own_share(stored), layer)

    takes, mesh = (*partitions((stack, stored)), jax.P()), stack.values.sharding.mesh
    mapped = jax.shard_map(place_share, mesh=mesh, in_specs=takes, out_specs=takes[0], check_vma=False)
    return jax.jit(mapped, donate_argnums=0).lower(stack, stored, 0)


def _place_batch(
    weights: dict[str, Any], batch: list[Piece], read: list[list[Shards]], placers: dict[tuple[str, Format], Callable]
) -> None:
    """Wait for the last batch, whose buffer is the next to be overwritten, and launch the work on this one."""
    jax.block_until_ready(weights)
    for piece, shards in zip(batch, read, strict=True):
        arrays = list(map(_to_devices, piece.arrays, shards))
        stored = jax.tree.unflatten(piece.structure, arrays)
        if piece.layer is not None:
            weights[piece.path] = placers[piece.path, piece.format](weights[piece.path], stored, piece.layer)
        else:
            weights[piece.path] = placers[piece.path, piece.format](stored) if piece.format.group else stored


def _to_devices(wanted: Wanted, shards: Shards) -> Array:
    shape, sharding = wanted.like.shape, wanted.like.sharding
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[first_element(index, shape)])


@partial(jax.jit, donate_argnames="stack")
def place_layer(stack: Matrix, stored: Matrix, layer: int) -> Matrix:
    """Transpose one layer into its stack, in the stack's form."""
    insert = partial(lax.platform_dependent, cpu=_insert_on_cpu, default=_insert)
    return jax.tree.map(lambda whole, part: insert(whole, part, layer), stack, in_form_of(stack, stored))


def _insert(whole: Array, part: Array, layer: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part.mT, layer, axis=0)


def _insert_on_cpu(whole: Array, part: Array, layer: Array) -> Array:
    """Move integers, or a CPU widens the whole stack for each layer. A TPU would copy the stack to cast it."""
    bits = jnp.dtype(f"uint{8 * whole.dtype.itemsize}")
    whole_bits, part_bits = (lax.bitcast_convert_type(array, bits) for array in (whole, part))
    # Rows that lie a power of two apart evict each other from the cache while they are transposed.
    padded = lax.optimization_barrier(jnp.pad(part_bits, [(0, 0)] * (part.ndim - 1) + [(0, CACHE_LINE_BYTES)]))
    return lax.bitcast_convert_type(_insert(whole_bits, padded[..., : part.shape[-1]], layer), whole.dtype)
