"""The program that encodes images and videos into the encoder cache, and the packing of their frames for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vllm_ironwood.kernels import Kernels
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.vision import Patches, VisionWeights, vision_tower
from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.plan import MultimodalItem
from vllm_ironwood.specs import Deployment

NO_ROW = -1


class Frame(NamedTuple):
    """An image, or two frames of a video. Attention stays within it."""

    pixels: np.ndarray
    sides: tuple[int, int]
    rows: np.ndarray  # of the encoder cache's table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PatchBatch:
    """The arrays are JAX's or NumPy's."""

    patches: Patches
    rows: Any  # i32[tokens], on all devices: where each token goes in the encoder cache's table

    @classmethod
    def abstract(cls, shapes: Shapes, bucket: int) -> "PatchBatch":
        spec = shapes.deployment.model.vision
        assert spec
        pixels = shapes.array(bucket, spec.patch_values, split=0)
        pair = shapes.array(2, bucket, dtype=jnp.int32, split=1)
        starts = shapes.array(bucket, dtype=jnp.int32, split=0)
        return cls(Patches(pixels, pair, pair, starts), shapes.array(bucket // spec.token_patches, dtype=jnp.int32))

    @classmethod
    def of(cls, frames: Sequence[Frame], deployment: Deployment, *, at_least: int = 0) -> "PatchBatch":
        spec = deployment.model.vision
        assert spec
        count = max(sum(len(frame.pixels) for frame in frames), at_least)
        bucket = next(bucket for bucket in deployment.patch_buckets if bucket >= count)
        pixels = np.zeros((bucket, spec.patch_values), jnp.dtype(deployment.dtype))
        coords, sides = np.zeros((2, 2, bucket), np.int32)
        starts = np.zeros(bucket, np.int32)
        rows = np.full(bucket // spec.token_patches, NO_ROW, np.int32)
        start = 0
        for frame in frames:
            own = slice(start, start + len(frame.pixels))
            height, width = frame.sides
            squares = np.indices(frame.sides).reshape(2, height // spec.merge, spec.merge, -1, spec.merge)
            pixels[own] = frame.pixels
            coords[:, own] = squares.swapaxes(2, 3).reshape(2, -1)
            sides[:, own] = [[height], [width]]
            starts[own] = start
            rows[start // spec.token_patches :][: len(frame.rows)] = frame.rows
            start = own.stop
        arrays: tuple = pixels, coords, sides, starts
        return cls(Patches(*arrays), rows)


def frames_of(mm_item: MultimodalItem, rows: np.ndarray) -> list[Frame]:
    count, height, width = mm_item.grid
    assert mm_item.pixels is not None, "vLLM leaves out the pixels only where the prefix cache covers them"
    pairs = zip(np.split(mm_item.pixels, count), np.split(rows, count), strict=True)
    return [Frame(pixels, (height, width), own_rows) for pixels, own_rows in pairs]


def patch_batches(frames: Sequence[Frame], deployment: Deployment) -> Iterator[PatchBatch]:
    first = patches = 0
    for index, frame in enumerate(frames):
        if patches + len(frame.pixels) > deployment.patch_buckets[-1]:
            yield PatchBatch.of(frames[first:index], deployment)
            first = index
            patches = 0
        patches += len(frame.pixels)
    if patches:
        yield PatchBatch.of(frames[first:], deployment)


def encode(
    caches: Caches, weights: VisionWeights, batch: PatchBatch, *, deployment: Deployment, kernels: Kernels
) -> Caches:
    """As one device runs it."""
    assert deployment.model.vision and caches.encoder_cache is not None
    own = vision_tower(weights, batch.patches, spec=deployment.model.vision, kernels=kernels)
    rows = batch.rows - own_token_ids(len(caches.encoder_cache))[0]
    embeddings = kernels.all_gather(own, axes=ALL_AXES)
    encoder_cache = caches.encoder_cache.at[rows].set(embeddings, mode="drop", wrap_negative_indices=False)
    return replace(caches, encoder_cache=encoder_cache)
