"""The program that encodes pictures into the gallery, and the packing of their frames into its batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vllm_ironwood.kernels.select import Kernels
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.vision import Patches, VisionWeights, vision_tower
from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.plan import MultimodalItem
from vllm_ironwood.specs.deployment import Deployment

NO_ROW = -1


class Frame(NamedTuple):
    """An image, or two frames of a video. Attention stays within it."""

    pixels: np.ndarray
    sides: tuple[int, int]
    rows: np.ndarray  # of the gallery


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PatchBatch:
    """The arrays are JAX's or NumPy's."""

    patches: Patches
    rows: Any  # i32[tokens], for all devices

    @classmethod
    def abstract(cls, shapes: Shapes, bucket: int) -> "PatchBatch":
        spec, pair = shapes.deployment.model.vision, shapes.array(2, bucket, dtype=jnp.int32, split=1)
        assert spec
        pixels, starts = (
            shapes.array(bucket, spec.patch_values, split=0),
            shapes.array(bucket, dtype=jnp.int32, split=0),
        )
        return cls(Patches(pixels, pair, pair, starts), shapes.array(bucket // spec.token_patches, dtype=jnp.int32))

    @classmethod
    def of(cls, frames: Sequence[Frame], deployment: Deployment, *, at_least: int = 0) -> "PatchBatch":
        spec, count = deployment.model.vision, max(sum(len(frame.pixels) for frame in frames), at_least)
        assert spec
        bucket, merge = next(bucket for bucket in deployment.patch_buckets if bucket >= count), spec.merge
        pixels = np.zeros((bucket, spec.patch_values), jnp.dtype(deployment.dtype))
        (places, sides), starts = np.zeros((2, 2, bucket), np.int32), np.zeros(bucket, np.int32)
        rows, start = np.full(bucket // spec.token_patches, NO_ROW, np.int32), 0
        for frame in frames:
            own, (height, width) = slice(start, start + len(frame.pixels)), frame.sides
            squares = np.indices(frame.sides).reshape(2, height // merge, merge, width // merge, merge)
            pixels[own], places[:, own] = frame.pixels, squares.swapaxes(2, 3).reshape(2, -1)
            sides[:, own], starts[own] = [[height], [width]], start
            rows[start // spec.token_patches :][: len(frame.rows)], start = frame.rows, own.stop
        arrays: tuple = pixels, places, sides, starts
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
            first, patches = index, 0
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
    encoder_cache = caches.encoder_cache.at[rows].set(
        kernels.all_gather(own, axes=ALL_AXES), mode="drop", wrap_negative_indices=False
    )
    return replace(caches, encoder_cache=encoder_cache)
