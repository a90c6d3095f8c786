"""Streams a checkpoint to the devices.

While the devices transpose one batch of pieces and put it in its place, the host reads the next. It therefore holds at
most two batches, each of the size of one layer of one matrix.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh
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
    programs = {name: compile(name, lower) for name, lower in loading_programs(deployment, mesh).items()}
    placers = {key: programs[name] for key, (name, _) in placing_programs(Shapes(deployment, mesh)).items()}
    weights = programs["zero_stacks"]()
    total = sum(piece.size_bytes for batch in batches for piece in batch)
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=not show_progress) as bar:
        for batch, arrays in zip(batches, read_batches(storage, tensors, batches), strict=True):
            between_batches()
            _place_batch(weights, batch, arrays, placers)
            bar.update(sum(piece.size_bytes for piece in batch))
        return jax.block_until_ready(QwenWeights.of(weights))


def loading_programs(deployment: Deployment, mesh: Mesh) -> dict[str, Lower]:
    shapes = Shapes(deployment, mesh)
    stacks = {weight.path: shapes.weight(weight) for weight in deployment.weights if isinstance(weight, MatrixSpec)}
    return {"zero_stacks": partial(lower_zeros, stacks), **dict(placing_programs(shapes).values())}


def _place_batch(
    weights: dict[str, Any],
    batch: list[Piece],
    read: list[dict[str, Shards]],
    placers: Mapping[tuple[str, Encoding], Callable],
) -> None:
    """Wait for the last batch, whose buffer is the next to be overwritten, and launch the work on this one."""
    jax.block_until_ready(weights)
    for piece, shards in zip(batch, read, strict=True):
        arrays = {role: _to_devices(wanted.like, shards[role]) for role, wanted in piece.arrays.items()}
        if piece.layer is not None:
            weights[piece.path] = placers[piece.path, piece.encoding](weights[piece.path], arrays, piece.layer)
        elif piece.encoding != UNQUANTISED:
            weights |= placers[piece.path, piece.encoding](arrays)
        else:
            weights[piece.path] = arrays["values"]


def _to_devices(like: jax.ShapeDtypeStruct, own: Shards) -> Array:
    return jax.make_array_from_callback(like.shape, like.sharding, lambda index: own[first_element(index, like.shape)])
