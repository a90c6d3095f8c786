"""The terms in which `weights.py` describes a weight: its stored names, its shape, and how the devices split it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.formats import SCALE_BLOCK, Form
from vllm_ironwood.specs.shards import Units

OUTPUTS = -2  # the axes of a matrix as it is stored
INPUTS = -1


class ShardSpec(NamedTuple):
    """Each of a rank's devices takes its part of each of the `runs`, which lie end to end on `axis`."""

    axis: int
    runs: tuple[Units, ...]
    devices: int

    @property
    def width(self) -> int:
        """On one device."""
        return sum(run.each(self.devices) * run.width for run in self.runs)


class Interleaved(NamedTuple):
    """A stored matrix's outputs are `repeats` times a run of each of the `widths`. Those in `taken` are ours."""

    repeats: int
    widths: tuple[int, ...]
    taken: tuple[int, ...]

    @property
    def outputs(self) -> int:
        return self.repeats * sum(self.widths[index] for index in self.taken)


@dataclass(frozen=True)
class WeightSpec:
    """A weight that every device holds whole, as it is stored."""

    path: str  # of its field in `QwenWeights`
    layers: tuple[str, ...]  # what each layer's names start with, as `checkpoint/names.py` spells them
    names: tuple[str, ...]  # of a layer's tensors in an unquantised checkpoint; the weight is those, end to end
    shape: tuple[int, ...]  # of each of them
    dtype: str | None = None  # on the devices, if it is not the activations'
    stacked: bool = True  # whether its first axis is the layers'
    default: float | None = None  # for a layer that stores none

    @property
    def module(self) -> str:
        """What to call it in a message."""
        name = self.stored_names(0)[0]
        if name.startswith(("mtp.", "visual.")):
            return name.partition(".")[0]
        return "experts" if ".experts." in name else name.removesuffix(".weight").rpartition(".")[2]

    def stored_names(self, layer: int) -> list[str]:
        return [self.layers[layer] + name for name in self.names]

    def arrays(self, form: Form) -> dict[str, ArraySpec]:
        """On one device."""
        return {"values": ArraySpec((*[len(self.layers)] * self.stacked, *self.shape), form.dtype)}


@dataclass(frozen=True, kw_only=True)
class TableSpec(WeightSpec):
    """A row for each token. The rows are padded, and sharded over all devices."""

    rows: int  # on one device

    def arrays(self, form: Form) -> dict[str, ArraySpec]:
        return {"values": ArraySpec((self.rows, *self.shape[1:]), form.dtype)}


@dataclass(frozen=True, kw_only=True)
class MatrixSpec(WeightSpec):
    """A layer is stored as [outputs, inputs], and held as [inputs, outputs] in a stack."""

    shard: ShardSpec | None = None
    interleaved: Interleaved | None = None
    local_experts: int = 0  # if each name is an expert's: how many of them a device holds
    has_kernel: bool = False  # whether the model multiplies by it in a way that takes quantised weights

    @property
    def whole_sides(self) -> tuple[int, int]:
        """The outputs and the inputs of one layer's matrix, or one expert's, before it is sharded."""
        outputs = self.shape[0] * (1 if self.local_experts else len(self.names))
        return self.interleaved.outputs if self.interleaved else outputs, math.prod(self.shape[1:])

    @property
    def sides(self) -> tuple[int, int]:
        """The same, on one device."""
        sides = list(self.whole_sides)
        if self.shard:
            sides[self.shard.axis] = self.shard.width
        return sides[0], sides[1]

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes on one device."""
        return (len(self.layers), self.local_experts) if self.local_experts else (len(self.layers),)

    @property
    def can_stay_quantised(self) -> bool:
        """The kernels take only whole blocks."""
        widths = (*self.shape, *(self.interleaved.widths if self.interleaved else ()))
        return self.has_kernel and not any(width % SCALE_BLOCK for width in widths)

    def arrays(self, form: Form) -> dict[str, ArraySpec]:
        outputs, inputs = self.sides
        arrays = form.arrays(inputs, outputs).items()
        return {name: ArraySpec((*self.stack, *array.shape), array.dtype) for name, array in arrays}
