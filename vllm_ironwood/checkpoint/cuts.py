"""Under tensor parallelism a matrix reaches the devices whole, and each cuts out its share."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.matrix import Matrix
from vllm_ironwood.specs.model import ModelSpec
from vllm_ironwood.specs.shares import Units, mlp_blocks

OUTPUTS, INPUTS = -2, -1  # the axes of a matrix as it is stored


class Cut(NamedTuple):
    """A device takes its part of each of the `runs`, which lie end to end on `axis`."""

    axis: int
    size: int  # of the axis, as stored
    runs: tuple[Units, ...]

    def own_share(self, stored: Matrix) -> Matrix:
        """Call it inside `shard_map`."""
        share = jax.tree.map(self._take, replace(stored, scales=None))
        # The scale of a whole tensor was read into one element for each output, which serves any of its inputs.
        by_output = stored.scales is not None and stored.scales.shape[OUTPUTS] == stored.values.shape[OUTPUTS]
        keeps_scales = stored.scales is None or (by_output and self.axis == INPUTS)
        return replace(share, scales=stored.scales if keeps_scales else jax.tree.map(self._take, stored.scales))

    def _take(self, array: Array) -> Array:
        step = self.size // array.shape[self.axis]  # the weights that an element covers
        device, devices = lax.axis_index("tp"), lax.axis_size("tp")
        padding = [(0, 0)] * array.ndim
        padding[self.axis] = 0, (sum(number * width for number, width in self.runs) - self.size) // step
        filler = int(array.dtype == jnp.float8_e8m0fnu)  # MXFP4's scales have no zero, and would get NaN
        array, start, parts = jnp.pad(array, padding, constant_values=filler), 0, []
        for run in self.runs:
            first, width = device * run.number // devices, run.width // step
            parts.append(lax.dynamic_slice_in_dim(array, start + first * width, run.each(devices) * width, self.axis))
            start += run.number * width
        return jnp.concatenate(parts, axis=self.axis)


def cut_of(path: str, model: ModelSpec, *, devices: int) -> Cut:
    """For a field of `QwenWeights` that the devices of a rank share out."""
    attention, delta_net = model.attention, model.delta_net
    queries, kv = Units(attention.heads, attention.head_dim), Units(attention.kv_heads, attention.head_dim)
    keys, values = Units(delta_net.key_heads, delta_net.key_dim), Units(delta_net.value_heads, delta_net.value_dim)
    gates = Units(delta_net.value_heads, 1)
    by_heads = {
        "attention": {"query": [queries], "gate": [queries], "key": [kv], "value": [kv], "out": [queries]},
        "delta_net": {
            "qkv": [keys, keys, values],
            "conv": [keys, keys, values],
            "gate": [values],
            "out": [values],
            "beta_and_time_step": [gates, gates],
            "time_step_bias": [gates],
            "log_decay_rate": [gates],
        },
    }
    *_, part, name = path.split(".")
    axis = INPUTS if name in ("out", "down") else OUTPUTS
    if part not in by_heads:
        return Cut(axis, model.mlp_width, (mlp_blocks(model, devices),))
    runs = by_heads[part][name]
    return Cut(axis, sum(number * width for number, width in runs), tuple(runs))
