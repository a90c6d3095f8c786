"""Splits a checkpoint into pieces for the devices: one layer of a stack of matrices, or another weight whole."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.checkpoint.parts import Part, parts_of
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.specs import UNQUANTISED, Deployment, Encoding, MatrixSpec, WeightSpec
from vllm_ironwood.specs.quantization import Quantization


class Wanted(NamedTuple):
    """An array that is the tensors of these names end to end, with zeros after them.

    Its split axis must be the first that is longer than one, so that each device's shard is a single run.
    """

    names: list[str]
    part: Part
    like: jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Piece:
    path: str  # of its field in `QwenWeights`
    layer: int | None  # its place in a stack
    encoding: Encoding
    arrays: dict[str, Wanted]  # by their roles in the format

    @property
    def size_bytes(self) -> int:
        return sum(math.prod(like.shape) * like.dtype.itemsize for *_, like in self.arrays.values())


def plan_batches(tensors: Mapping[str, StoredTensor], deployment: Deployment, mesh: Mesh) -> list[list[Piece]]:
    shapes = Shapes(deployment, mesh)
    return in_batches((piece for weight in deployment.weights for piece in pieces_of(weight, shapes)), tensors)


def in_batches(unordered: Iterable[Piece], tensors: Mapping[str, StoredTensor]) -> list[list[Piece]]:
    """The vocabulary's tables come before the buffers for the stacks fill up.

    Layers follow the files, so that reading ahead pays. A batch is read at once. Small pieces share one, or each would
    wait out a bucket's latency alone; together they are no larger than one layer of the largest matrix.
    """

    def place(piece: Piece) -> tuple[bool, tuple]:
        return piece.layer is not None, tensors.get(piece.arrays["values"].names[0], ())

    pieces = sorted(unordered, key=place)
    most_bytes = max((piece.size_bytes for piece in pieces if piece.layer is not None), default=0)
    batches: list[list[Piece]] = []
    for piece in pieces:
        if not batches or sum(other.size_bytes for other in batches[-1]) + piece.size_bytes > most_bytes:
            batches.append([])
        batches[-1].append(piece)
    return batches


def accepted_pieces(weight: WeightSpec, shapes: Shapes) -> list[Piece]:
    """As the checkpoint stores them; and unquantised, as a trainer sends them, unless they are held in 4 bits."""
    stored = pieces_of(weight, shapes)
    if shapes.deployment.form_of(weight).format.group:
        return stored
    plain = pieces_of(weight, shapes, Quantization())
    return stored + [piece for piece, own in zip(plain, stored, strict=True) if own.encoding != UNQUANTISED]


def pieces_of(weight: WeightSpec, shapes: Shapes, quantization: Quantization | None = None) -> list[Piece]:
    """`quantization` gives their encodings, if those are not the deployment's."""
    quantization = quantization or shapes.deployment.model.quantization
    layers = range(len(weight.layers))
    if isinstance(weight, MatrixSpec):
        return [_to_convert(weight, layer, quantization.encoding(weight.path, layer), shapes) for layer in layers]
    if (encoding := quantization.encoding(weight.path, 0)) != UNQUANTISED:  # the head
        return [_to_convert(weight, None, encoding, shapes)]
    names = [name for layer in layers for name in weight.stored_names(layer)]
    like = shapes.weight(weight)
    part = parts_of(weight, UNQUANTISED, method=None, dtype=like.dtype.name)["values"]
    return [Piece(weight.path, None, UNQUANTISED, {"values": Wanted(names, part, like)})] if names else []


def _to_convert(weight: WeightSpec, layer: int | None, encoding: Encoding, shapes: Shapes) -> Piece:
    """Each device is given its own experts, or else all of the matrix."""
    names = weight.stored_names(layer or 0)
    split = 1 if isinstance(weight, MatrixSpec) and weight.local_experts else None

    def wanted(part: Part) -> Wanted:
        like: Any = shapes.array(1, len(names), *part.array.shape, dtype=part.array.dtype, split=split)
        return Wanted([part.name_in(name) for name in names], part, like)

    method = shapes.deployment.model.quantization.method
    parts = parts_of(weight, encoding, method=method, dtype=weight.dtype or shapes.deployment.dtype)
    return Piece(weight.path, layer, encoding, {role: wanted(part) for role, part in parts.items()})
