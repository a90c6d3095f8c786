"""The weights that the devices hold: overwritten in place, moved to the host and back, or given up."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from vllm_ironwood.checkpoint.headers import Header
from vllm_ironwood.checkpoint.load import from_shards, place_batches
from vllm_ironwood.checkpoint.pieces import Piece, in_batches
from vllm_ironwood.checkpoint.place import placing_programs
from vllm_ironwood.checkpoint.read import Shards, first_element
from vllm_ironwood.checkpoint.storage import Storage
from vllm_ironwood.checkpoint.update import Section
from vllm_ironwood.compilation.device_layouts import Relayout
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.specs import HEAD, UNQUANTISED, MatrixSpec
from vllm_ironwood.specs.weights import HEAD_SCALES


class ResidentWeights:
    """It owns the arrays. A tree that `for_steps` returned is of no use after any other call. Nothing here compiles."""

    def __init__(
        self, weights: QwenWeights, formats: QwenWeights, shapes: Shapes, programs: Mapping[str, Callable]
    ) -> None:
        """`formats` are the steps', and `programs` has the loading programs."""
        self.shapes = shapes
        self._specs = {weight.path: weight for weight in shapes.deployment.weights}
        self._likes = {path: shapes.weight(weight) for path, weight in self._specs.items()}
        self._arrays: dict[str, Any] = {path: attrgetter(path)(weights) for path in self._specs}
        self._layouts = {path: Relayout(own, attrgetter(path)(formats)) for path, own in self._arrays.items()}
        self._zero_stacks = programs["zero_stacks"]
        self._placers = {key: programs[name] for key, (name, _) in placing_programs(shapes).items()}
        self._on_host: dict[str, list[Shards]] = {}  # by path, and by leaf

    def for_steps(self) -> QwenWeights:
        for path, layout in self._layouts.items():
            self._arrays[path] = layout.there(self._arrays[path])
        return QwenWeights.of(self._arrays)

    def place(self, storage: Storage, tensors: Header, pieces: Sequence[Piece], *, show_progress: bool = False) -> None:
        if not pieces:
            return
        for path in dict.fromkeys(piece.path for piece in pieces if piece.layer is not None):
            self._arrays[path] = self._layouts[path].back(self._arrays[path])
        batches = in_batches(pieces, tensors)
        place_batches(self._arrays, storage, tensors, batches, self._placers, show_progress=show_progress)
        if HEAD_SCALES in self._specs and any((own.path, own.encoding) == (HEAD, UNQUANTISED) for own in pieces):
            self._arrays[HEAD_SCALES] = _filled(self._likes[HEAD_SCALES], 1)

    def offload(self, *, discard: Collection[Section] = ()) -> None:
        """Free the devices. Nothing is freed until all that is kept has been copied, which may run out of memory."""
        kept = (path for path in self._intact() if Section.of(self._specs[path]) not in discard)
        self._on_host = {path: [_to_host(array) for array in jax.tree.leaves(self._arrays[path])] for path in kept}
        self._free(list(self._arrays))

    def restore(self) -> set[Section]:
        """Give each weight its memory again, and return the sections in which some are now zeros.

        Those were discarded, or were donated to a program that failed.
        """
        stacks = {}
        if any(isinstance(self._specs[path], MatrixSpec) for path in self._lost()):
            # One program makes all the stacks, and two of the language model's would not fit.
            self._free([path for path in self._arrays if Section.of(self._specs[path]) is Section.TEXT])
            stacks = self._zero_stacks()
        lost = self._lost()
        for path, like in self._likes.items():
            zeros = stacks.pop(path, None)
            if path in self._on_host:
                leaves, structure = jax.tree.flatten(like)
                self._arrays[path] = jax.tree.unflatten(structure, map(from_shards, leaves, self._on_host[path]))
            elif path in lost:
                self._arrays[path] = _filled(like, 0) if zeros is None else zeros
        jax.block_until_ready(self._arrays)
        self._on_host = {}
        return {Section.of(self._specs[path]) for path in lost}

    def _lost(self) -> set[str]:
        return self._specs.keys() - self._intact() - self._on_host.keys()

    def _intact(self) -> list[str]:
        leaves = {path: jax.tree.leaves(weight) for path, weight in self._arrays.items()}
        return [path for path, own in leaves.items() if not any(array.is_deleted() for array in own)]

    def _free(self, paths: Sequence[str]) -> None:
        for array in jax.tree.leaves([self._arrays.pop(path) for path in paths]):
            if not array.is_deleted():
                array.delete()


def _to_host(array: jax.Array) -> Shards:
    """One copy of each distinct shard. On a simulated device `np.asarray` would only view the device's memory."""
    distinct = {first_element(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    jax.copy_to_host_async(distinct)
    return {start: np.array(shard, order="C") for start, shard in distinct.items()}


def _filled(like: jax.ShapeDtypeStruct, value: int) -> jax.Array:
    shape = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.full(shape, value, like.dtype))
