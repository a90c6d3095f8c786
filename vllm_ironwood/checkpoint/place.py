"""The programs that convert a piece on the devices, and put it in its place."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.stages import Lowered

from vllm_ironwood.checkpoint.convert import convert_head, convert_layer
from vllm_ironwood.checkpoint.pieces import Piece, accepted_pieces
from vllm_ironwood.compilation.lowering import Lower, lower_for
from vllm_ironwood.kernels import Matrix
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.arrays import partitions
from vllm_ironwood.specs import HEAD, UNQUANTISED, Encoding, MatrixSpec, TableSpec
from vllm_ironwood.specs.weights import HEAD_SCALES

CACHE_LINE_BYTES = 64


def placing_programs(shapes: Shapes) -> dict[tuple[str, Encoding], tuple[str, Lower]]:
    """A named program for each weight's path, and each encoding that it may come in. Like stacks share one."""
    programs: dict[tuple[str, Encoding], tuple[str, Lower]] = {}
    shared: dict[Any, tuple[str, Lower]] = {}
    for weight in shapes.deployment.weights:
        for encoding, piece in {piece.encoding: piece for piece in accepted_pieces(weight, shapes)}.items():
            if isinstance(weight, MatrixSpec):
                unnamed = replace(weight, path="", layers=(), names=())
                work = unnamed, weight.stack, len(weight.names), shapes.deployment.form_of(weight), encoding
                name = f"place_{weight.path}_{len(shared)}"
                lower = partial(_lower_placing, weight, piece, shapes)
                programs[weight.path, encoding] = shared.setdefault(work, (name, lower))
            elif isinstance(weight, TableSpec) and encoding != UNQUANTISED:
                programs[weight.path, encoding] = "unpack_head", partial(_lower_unpacking, weight, piece, shapes)
    return programs


def _likes(piece: Piece) -> dict[str, jax.ShapeDtypeStruct]:
    return {role: wanted.like for role, wanted in piece.arrays.items()}


def _lower_placing(weight: MatrixSpec, piece: Piece, shapes: Shapes) -> Lowered:
    stack = shapes.weight(weight)
    form = shapes.deployment.form_of(weight)

    def place_layer(stack: Matrix, arrays: Mapping[str, Array], layer: Array) -> Matrix:
        """Transpose one layer into its stack."""
        converted = convert_layer(arrays, weight=weight, encoding=piece.encoding, form=form)
        insert = partial(lax.platform_dependent, cpu=_insert_on_cpu, default=_insert)
        filled = jax.tree.map(lambda whole, part: insert(whole, part, layer), vars(stack), vars(converted))
        return replace(stack, **filled)

    takes = (*partitions((stack, _likes(piece))), jax.P())
    mapped = jax.shard_map(place_layer, mesh=shapes.mesh, in_specs=takes, out_specs=takes[0], check_vma=False)
    return lower_for(shapes.mesh, jax.jit(mapped, donate_argnums=0), stack, _likes(piece), 0)


def _lower_unpacking(weight: TableSpec, piece: Piece, shapes: Shapes) -> Lowered:
    tables = {own.path: shapes.weight(own) for own in shapes.deployment.weights if own.path in (HEAD, HEAD_SCALES)}

    def padded(array: Array, table: Any) -> Array:
        rows = (0, table.shape[0] - len(array))
        return jnp.pad(array.astype(table.dtype), [rows, *[(0, 0)] * (array.ndim - 1)])

    def unpack_head(arrays: Mapping[str, Array]) -> dict[str, Array]:
        found = convert_head(arrays, weight=weight, encoding=piece.encoding, scales_apart=HEAD_SCALES in tables)
        return {path: padded(array, table) for (path, table), array in zip(tables.items(), found, strict=True)}

    shardings = {path: table.sharding for path, table in tables.items()}
    return lower_for(shapes.mesh, jax.jit(unpack_head, out_shardings=shardings), _likes(piece))


def _insert(whole: Array, part: Array, layer: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, part.mT, layer, axis=0)


def _insert_on_cpu(whole: Array, part: Array, layer: Array) -> Array:
    """Move integers, or a CPU widens the whole stack for each layer. A TPU would copy the stack to cast it."""
    bits = jnp.dtype(f"uint{8 * whole.dtype.itemsize}")
    whole_bits, part_bits = (lax.bitcast_convert_type(array, bits) for array in (whole, part))
    # Rows that lie a power of two apart evict each other from the cache while they are transposed.
    padded = lax.optimization_barrier(jnp.pad(part_bits, [(0, 0)] * (part.ndim - 1) + [(0, CACHE_LINE_BYTES)]))
    return lax.bitcast_convert_type(_insert(whole_bits, padded[..., : part.shape[-1]], layer), whole.dtype)
