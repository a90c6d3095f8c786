"""Lays an adapter's matrices out as the devices hold them: stacked by layer, padded in rank, and sharded."""

import itertools
from collections.abc import Mapping

import numpy as np

from vllm_ironwood.specs import LoraSpec, LowRank, MatrixSpec, WeightSpec
from vllm_ironwood.specs.weight import INPUTS, OUTPUTS, Interleaved, ShardSpec


def stack_updates(weight: WeightSpec, updates: Mapping[str, LowRank], lora: LoraSpec, dtype: np.dtype) -> LowRank:
    """`updates` has [rank, inputs] and [rank, outputs] of some stored matrices, by their names."""
    outputs, inputs = (1, *weight.shape)[-2:]
    matrices = len(weight.names)
    a = np.zeros((len(weight.layers), matrices * lora.rank, inputs), dtype)
    b = np.zeros((len(weight.layers), matrices * lora.rank, matrices * outputs), dtype)
    for layer in range(len(weight.layers)):
        for index, name in enumerate(weight.stored_names(layer)):
            if own := updates.get(name):
                ranks = slice(index * lora.rank, index * lora.rank + len(own.a))
                a[layer, ranks] = own.a
                b[layer, ranks, index * outputs : (index + 1) * outputs] = own.b
    if isinstance(weight, MatrixSpec) and weight.interleaved:
        b = _own_outputs(b, weight.interleaved)
    if isinstance(weight, MatrixSpec) and weight.shard:
        return LowRank(_by_device(a, weight.shard, side=INPUTS), _by_device(b, weight.shard, side=OUTPUTS))
    return LowRank(a, b)


def _own_outputs(b: np.ndarray, rows: Interleaved) -> np.ndarray:
    *stack, _ = b.shape
    runs = np.split(b.reshape(*stack, rows.repeats, -1), list(itertools.accumulate(rows.widths))[:-1], axis=-1)
    return np.concatenate([runs[index].reshape(*stack, -1) for index in rows.taken], axis=-1)


def _by_device(stack: np.ndarray, shard: ShardSpec, *, side: int) -> np.ndarray:
    """The devices' stacks, end to end. Each has all of the side that is not sharded."""
    if side != shard.axis:
        return np.concatenate([stack] * shard.devices)
    ends = list(itertools.accumulate(run.size for run in shard.runs))
    runs = np.split(np.pad(stack, [(0, 0), (0, 0), (0, ends[-1] - stack.shape[-1])]), ends[:-1], axis=-1)

    def of_device(device: int) -> np.ndarray:
        parts = []
        for units, run in zip(shard.runs, runs, strict=True):
            first = device * units.number // shard.devices
            parts.append(run[..., first * units.width : (first + units.each(shard.devices)) * units.width])
        return np.concatenate(parts, axis=-1)

    return np.concatenate([of_device(device) for device in range(shard.devices)])
