"""Streams a checkpoint to the devices.

While the devices transpose one batch of pieces and put it in its place, the host reads the next. It therefore holds at
most two batches, each of the size of one layer of one matrix.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
from jax.stages import Lowered
from tqdm import tqdm

from vllm_ironwood.checkpoint.headers import StoredTensor
from vllm_ironwood.checkpoint.inventory import find_tensors
from vllm_ironwood.checkpoint.pieces import Piece, plan_batches
from vllm_ironwood.checkpoint.place import placing_programs
from vllm_ironwood.checkpoint.read import Shards, first_element, read_batches
from vllm_ironwood.checkpoint.storage import Storage
from vllm_ironwood.compilation.lowering import Compile, Lower, lower_and_compile
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.arrays import lower_zeros
from vllm_ironwood.specs import UNQUANTISED, Deployment, Encoding, MatrixSpec

type Placers = Mapping[tuple[str, Encoding], Callable]  # by a weight's path, and the encoding that it comes in


def load_weights(
    storage: Storage,
    stored: Mapping[str, StoredTensor],
    deployment: Deployment,
    mesh: Mesh,
    *,
    show_progress: bool = True,
    compile: Compile = lower_and_compile,
    between_batches: Callable[[], None] = lambda: None,
) -> QwenWeights:
    """Headers that do not fit the deployment's model raise ValueError before any weight is read.

    `between_batches` may raise, to give up.
    """
    tensors = find_tensors(stored, deployment.model, deployment.weights)
    batches = plan_batches(tensors, deployment, mesh)
    shapes = Shapes(deployment, mesh)
    placers = placers_for(shapes, compile, only={(piece.path, piece.encoding) for batch in batches for piece in batch})
    weights = compile("zero_stacks", partial(_lower_stacks, shapes))()
    place_batches(weights, storage, tensors, batches, placers, show_progress=show_progress, between=between_batches)
    return QwenWeights.of(weights)


def place_batches(
    weights: dict[str, Any],
    storage: Storage,
    tensors: Mapping[str, StoredTensor],
    batches: list[list[Piece]],
    placers: Placers,
    *,
    show_progress: bool = False,
    between: Callable[[], None] = lambda: None,
) -> None:
    """Overwrite these pieces of `weights`, which are by path. No stack is copied."""
    total = sum(piece.size_bytes for batch in batches for piece in batch)
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=not show_progress) as bar:
        for batch, arrays in zip(batches, read_batches(storage, tensors, batches), strict=True):
            between()
            _place_batch(weights, batch, arrays, placers)
            bar.update(sum(piece.size_bytes for piece in batch))
        jax.block_until_ready(weights)


def loading_programs(deployment: Deployment, mesh: Mesh) -> dict[str, Lower]:
    """All that a start or an update can need."""
    shapes = Shapes(deployment, mesh)
    return {"zero_stacks": partial(_lower_stacks, shapes), **dict(placing_programs(shapes).values())}


def placers_for(shapes: Shapes, compile: Compile, *, only: Collection[tuple[str, Encoding]]) -> Placers:
    wanted = {key: program for key, program in placing_programs(shapes).items() if key in only}
    programs = {name: compile(name, lower) for name, lower in dict(wanted.values()).items()}
    return {key: programs[name] for key, (name, _) in wanted.items()}


def _lower_stacks(shapes: Shapes) -> Lowered:
    matrices = (weight for weight in shapes.deployment.weights if isinstance(weight, MatrixSpec))
    return lower_zeros({weight.path: shapes.weight(weight) for weight in matrices})


def _place_batch(weights: dict[str, Any], batch: list[Piece], read: list[dict[str, Shards]], placers: Placers) -> None:
    """Wait for the last batch, whose buffer is the next to be overwritten, and launch the work on this one."""
    jax.block_until_ready(weights)
    for piece, shards in zip(batch, read, strict=True):
        arrays = {role: from_shards(wanted.like, shards[role]) for role, wanted in piece.arrays.items()}
        if piece.layer is not None:
            weights[piece.path] = placers[piece.path, piece.encoding](weights[piece.path], arrays, piece.layer)
        elif piece.encoding != UNQUANTISED:
            weights |= placers[piece.path, piece.encoding](arrays)
        else:
            weights[piece.path] = arrays["values"]


def from_shards(like: jax.ShapeDtypeStruct, own: Shards) -> Array:
    return jax.make_array_from_callback(like.shape, like.sharding, lambda index: own[first_element(index, like.shape)])
