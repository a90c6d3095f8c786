"""A page or a state in host memory. It has every head once, so it suits any rank of any layout."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vllm_ironwood.kernels.gated_delta.cache import fold
from vllm_ironwood.specs import Deployment, RecurrentLayout

type Block = dict[str, np.ndarray]  # a layout's arrays, for a pool of one

KV_HEADS_AXIS = 3
STATE_HEADS_AXIS = 2


class Pages:
    """Their contents are opaque, whatever the format."""

    name = "pages"  # of the field in `Caches`

    def __init__(self, deployment: Deployment) -> None:
        self._heads = deployment.model.attention.kv_heads
        self._tp = deployment.layout.tp
        self.batch = deployment.pages_per_move  # the blocks of each rank that one program copies
        self.shard = deployment.paged.arrays(1)  # a block's arrays on one device
        self.whole = replace(deployment.paged, kv_heads=self._heads).arrays(1)  # and on the host
        self.holders = _first_holders(self._heads, self._tp)  # a rank's devices that hold every head between them

    def join(self, shards: Sequence[Block]) -> Block:
        """From the shards of the `holders`."""
        return {name: _concatenate([shard[name] for shard in shards], KV_HEADS_AXIS) for name in shards[0]}

    def split(self, block: Block) -> list[Block]:
        """A shard for each device of a rank."""
        parts = {name: _split(block[name], KV_HEADS_AXIS, heads=self._heads, devices=self._tp) for name in block}
        return [{name: parts[name][device] for name in block} for device in range(self._tp)]


class States:
    """A recurrent state with its convolution's inputs, whose channels are queries, keys and values end to end."""

    name = "states"
    batch = 1

    def __init__(self, deployment: Deployment) -> None:
        spec = deployment.model.delta_net
        self._tp = deployment.layout.tp
        self._shard_layout = deployment.recurrent
        self._layout = replace(deployment.recurrent, key_heads=spec.key_heads, value_heads=spec.value_heads)
        self.shard = self._shard_layout.state_slot_arrays(1)
        self.whole = self._layout.state_slot_arrays(1)
        self.holders = range(self._tp)

    def join(self, shards: Sequence[Block]) -> Block:
        queries, keys, values = zip(*(_unfold(shard["conv"], self._shard_layout) for shard in shards), strict=True)
        repeats = _first_holders(self._layout.key_heads, len(shards)).step
        return {
            "states": _concatenate([shard["states"] for shard in shards], STATE_HEADS_AXIS),
            "conv": fold(np.concatenate([*queries[::repeats], *keys[::repeats], *values], axis=-1), np),
        }

    def split(self, block: Block) -> list[Block]:
        whole = self._layout
        states = _split(block["states"], STATE_HEADS_AXIS, heads=whole.value_heads, devices=self._tp)
        runs = zip(_unfold(block["conv"], whole), (whole.key_heads, whole.key_heads, whole.value_heads), strict=True)
        channels = [_split(run, -1, heads=heads, devices=self._tp) for run, heads in runs]
        convs = [fold(np.concatenate(own, axis=-1), np) for own in zip(*channels, strict=True)]
        return [{"states": state, "conv": conv} for state, conv in zip(states, convs, strict=True)]


type Kind = Pages | States


def kinds_of(deployment: Deployment) -> tuple[Kind, Kind]:
    return Pages(deployment), States(deployment)


def block_bytes(kind: Kind) -> int:
    return sum(spec.nbytes for spec in kind.whole.values())


def _first_holders(heads: int, devices: int) -> range:
    """With fewer heads than devices, neighbours hold the same one."""
    return range(0, devices, max(devices // heads, 1))


def _split(array: np.ndarray, axis: int, *, heads: int, devices: int) -> list[np.ndarray]:
    parts = np.split(array, min(heads, devices), axis)
    return [parts[device * len(parts) // devices] for device in range(devices)]


def _concatenate(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """NumPy would copy a lone array too."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _unfold(conv: np.ndarray, layout: RecurrentLayout) -> list[np.ndarray]:
    channels = conv.reshape(*conv.shape[:-2], -1)
    key_width = layout.key_heads * layout.key_dim
    return np.split(channels[..., : layout.conv_channels], [key_width, 2 * key_width], axis=-1)
