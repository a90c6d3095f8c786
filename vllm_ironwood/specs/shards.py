"""How the devices of a tensor-parallel rank shard a layer: by heads, and an MLP by blocks of its width."""

from dataclasses import replace
from typing import NamedTuple

from vllm_ironwood.specs.arrays import LANES, round_up
from vllm_ironwood.specs.formats import SCALE_BLOCK
from vllm_ironwood.specs.layout import Layout
from vllm_ironwood.specs.model import ModelSpec


class Units(NamedTuple):
    """Heads or blocks, side by side on an axis. If there are fewer than devices, neighbours hold the same one."""

    number: int
    width: int

    @property
    def size(self) -> int:
        return self.number * self.width

    def each(self, devices: int) -> int:
        return max(self.number // devices, 1)


def mlp_blocks(model: ModelSpec, devices: int) -> Units:
    """Zeros fill up the width, so that no device gets part of an FP8 scale's block, or of a vector register."""
    return Units(round_up(model.mlp_width, devices * SCALE_BLOCK) // SCALE_BLOCK, SCALE_BLOCK)


def padded_vocab(model: ModelSpec, layout: Layout) -> int:
    """Each device holds a whole number of vector registers of it."""
    return round_up(model.vocab, layout.devices * LANES)


def shard_of(model: ModelSpec, layout: Layout) -> ModelSpec:
    """The narrower model that one of the devices computes. Its layers' results add up to the whole model's."""
    tp = layout.tp
    attention = model.attention
    linear = model.delta_net
    return replace(
        model,
        attention=replace(attention, heads=attention.heads // tp, kv_heads=max(attention.kv_heads // tp, 1)),
        delta_net=replace(linear, value_heads=linear.value_heads // tp, key_heads=max(linear.key_heads // tp, 1)),
        mlp_width=mlp_blocks(model, tp).each(tp) * SCALE_BLOCK if layout.splits_mlp(model) else model.mlp_width,
    )
