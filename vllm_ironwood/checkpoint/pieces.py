"""Cuts a checkpoint into pieces for the devices: one layer of a stack of matrices, or another weight whole."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from vllm_ironwood.checkpoint.cuts import Cut, cut_of
from vllm_ironwood.checkpoint.files import StoredTensor
from vllm_ironwood.checkpoint.names import Sources, check_tensors, find_sources
from vllm_ironwood.checkpoint.parts import Part
from vllm_ironwood.kernels.fp4 import matrix_of
from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.shapes import SHARED_OUT
from vllm_ironwood.specs.formats import Form, Format
from vllm_ironwood.specs.model import ModelSpec


class Wanted(NamedTuple):
    """An array that is `parts` end to end, with zeros after them.

    Its split axis must be the first that is longer than one, so that each device's share is a single run.
    """

    parts: list[Part]
    like: jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Piece:
    path: str  # of its field in `QwenWeights`
    layer: int | None  # its place in a stack
    arrays: list[Wanted]  # a matrix is as stored, [outputs, inputs]; its scales, if any, follow it
    structure: Any  # that they unflatten into

    @classmethod
    def of(cls, path: str, layer: int | None, parts: list[Part], stored: Any) -> "Piece":
        """`stored` is the shapes that the parts' tensors are read into."""
        likes, structure = jax.tree.flatten(stored)
        by_array = zip(*(part.tensors for part in parts), strict=True)
        return cls(path, layer, [Wanted(list(own), like) for own, like in zip(by_array, likes, strict=True)], structure)

    @property
    def format(self) -> Format:
        return self.arrays[0].parts[0].format

    @property
    def size_bytes(self) -> int:
        return sum(math.prod(like.shape) * like.dtype.itemsize for _, like in self.arrays)


def fields_of(weights: QwenWeights) -> tuple[dict[str, Any], Any]:
    """Each matrix or array by its path, and the structure that they unflatten into."""
    leaves, structure = jax.tree.flatten_with_path(weights, is_leaf=lambda node: isinstance(node, Matrix))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}, structure


def plan_batches(stored: dict[str, StoredTensor], model: ModelSpec, shapes: QwenWeights) -> list[list[Piece]]:
    """Raise ValueError unless `stored` is the model's.

    The vocabulary's tables come before the buffers for the stacks fill up. Layers follow the files, so that reading
    ahead pays. A batch is read at once. Small pieces share one, or each would wait out a bucket's latency alone;
    together they are no larger than one layer of the largest matrix.
    """
    sources = find_sources(model, stored, with_draft=shapes.draft is not None)
    check_tensors(sources, stored)
    pieces = [piece for path, shape in fields_of(shapes)[0].items() for piece in _pieces(path, sources, shape, model)]
    pieces.sort(key=lambda piece: (piece.layer is not None, stored[piece.arrays[0].parts[0].name]))
    most_bytes = max(piece.size_bytes for piece in pieces if piece.layer is not None)
    batches: list[list[Piece]] = []
    for piece in pieces:
        if not batches or sum(other.size_bytes for other in batches[-1]) + piece.size_bytes > most_bytes:
            batches.append([])
        batches[-1].append(piece)
    return batches


def cut_for(path: str, stack: Any, model: ModelSpec) -> Cut | None:
    sharding = stack.values.sharding
    return cut_of(path, model, devices=sharding.mesh.shape["tp"]) if sharding.spec == SHARED_OUT else None


def stored_layer(stack: Any, cut: Cut | None, format: Format) -> Any:
    """The shapes of one layer of a `Matrix` of shapes, as a checkpoint has it."""
    (inputs, outputs), sharding = stack.sides, stack.values.sharding
    sides = [outputs, inputs]
    if cut:
        sides[cut.axis], sharding = cut.size, NamedSharding(sharding.mesh, PartitionSpec())
    return _stored(format, (1, *stack.values.shape[1:-2]), *sides, like=stack.values.update(sharding=sharding))


def stored_table(table: Any, format: Format) -> Any:
    """The shapes of a 4-bit head. The scale of the whole tensor is a weight of its own."""
    return replace(_stored(format, (), *table.shape, like=table), scales=None)


def _stored(format: Format, stack: tuple[int, ...], outputs: int, inputs: int, *, like: Any) -> Any:
    """A tensor's one scale is read into an element for each output."""
    arrays = Form(format, like.dtype.name, takes_fp8=format is Format.FP8_TENSOR).arrays(inputs, outputs)
    return matrix_of({name: like.update(shape=(*stack, *a.shape[::-1]), dtype=a.dtype) for name, a in arrays.items()})


def _pieces(path: str, sources: Sources, shape: Any, model: ModelSpec) -> list[Piece]:
    layers = sources[path]
    if isinstance(shape, Matrix):
        cut = cut_for(path, shape, model)
        stored = {format: stored_layer(shape, cut, format) for format in {parts[0].format for parts in layers}}
        return [Piece.of(path, layer, parts, stored[parts[0].format]) for layer, parts in enumerate(layers)]
    parts = [part for parts in layers for part in parts]
    return [Piece.of(path, None, parts, stored_table(shape, parts[0].format) if parts[0].groups else shape)]
