"""A page or a state in host memory. It has every head once, so it suits any rank of any layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.recurrent_layout import RecurrentLayout, folded_shape

type Block = dict[str, np.ndarray]  # a layout's arrays, for a pool of one

KV_HEADS_AXIS, STATE_HEADS_AXIS = 3, 2


@dataclass(frozen=True)
class Pages:
    """Their contents are opaque, whatever the format."""

    deployment: Deployment
    name = "pages"  # of the field in `Caches`

    @property
    def batch(self) -> int:
        return self.deployment.pages_per_move

    @property
    def share(self) -> dict[str, ArraySpec]:
        return self.deployment.paged.arrays(1)

    @property
    def whole(self) -> dict[str, ArraySpec]:
        return replace(self.deployment.paged, kv_heads=self.deployment.model.attention.kv_heads).arrays(1)

    @property
    def holders(self) -> range:
        """The devices of a rank that hold every head between them."""
        return _first_holders(self.deployment.model.attention.kv_heads, self.deployment.layout.tp)

    def join(self, shares: Sequence[Block]) -> Block:
        """From the shares of the `holders`."""
        return {name: _concatenate([share[name] for share in shares], KV_HEADS_AXIS) for name in shares[0]}

    def split(self, block: Block) -> list[Block]:
        """A share for each device of a rank."""
        heads, devices = self.deployment.model.attention.kv_heads, self.deployment.layout.tp
        parts = {name: _deal(array, KV_HEADS_AXIS, heads=heads, devices=devices) for name, array in block.items()}
        return [{name: parts[name][device] for name in block} for device in range(devices)]


@dataclass(frozen=True)
class States:
    """A recurrent state with its convolution's inputs, whose channels are queries, keys and values end to end."""

    deployment: Deployment
    name = "states"
    batch = 1

    @property
    def share(self) -> dict[str, ArraySpec]:
        return self.deployment.recurrent.state_slot_arrays(1)

    @property
    def whole(self) -> dict[str, ArraySpec]:
        return self._whole_layout.state_slot_arrays(1)

    @property
    def holders(self) -> range:
        return range(self.deployment.layout.tp)

    def join(self, shares: Sequence[Block]) -> Block:
        queries, keys, values = zip(*(_unfold(s["conv"], self.deployment.recurrent) for s in shares), strict=True)
        repeats = _first_holders(self._whole_layout.key_heads, len(shares)).step
        return {
            "states": _concatenate([share["states"] for share in shares], STATE_HEADS_AXIS),
            "conv": _fold([*queries[::repeats], *keys[::repeats], *values]),
        }

    def split(self, block: Block) -> list[Block]:
        whole, devices = self._whole_layout, self.deployment.layout.tp
        states = _deal(block["states"], STATE_HEADS_AXIS, heads=whole.value_heads, devices=devices)
        runs = zip(_unfold(block["conv"], whole), (whole.key_heads, whole.key_heads, whole.value_heads), strict=True)
        channels = [_deal(run, -1, heads=heads, devices=devices) for run, heads in runs]
        return [{"states": state, "conv": _fold(own)} for state, *own in zip(states, *channels, strict=True)]

    @property
    def _whole_layout(self) -> RecurrentLayout:
        spec = self.deployment.model.delta_net
        return replace(self.deployment.recurrent, key_heads=spec.key_heads, value_heads=spec.value_heads)


type Kind = Pages | States


def kinds_of(deployment: Deployment) -> tuple[Kind, Kind]:
    return Pages(deployment), States(deployment)


def block_bytes(kind: Kind) -> int:
    return sum(spec.nbytes for spec in kind.whole.values())


def _first_holders(heads: int, devices: int) -> range:
    """With fewer heads than devices, neighbours hold the same one."""
    return range(0, devices, max(devices // heads, 1))


def _deal(array: np.ndarray, axis: int, *, heads: int, devices: int) -> list[np.ndarray]:
    parts = np.split(array, min(heads, devices), axis)
    return [parts[device * len(parts) // devices] for device in range(devices)]


def _concatenate(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """NumPy would copy a lone array too."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _unfold(conv: np.ndarray, layout: RecurrentLayout) -> list[np.ndarray]:
    channels, key_width = conv.reshape(*conv.shape[:-2], -1), layout.key_heads * layout.key_dim
    return np.split(channels[..., : layout.conv_channels], [key_width, 2 * key_width], axis=-1)


def _fold(runs: Sequence[np.ndarray]) -> np.ndarray:
    *lead, width = (channels := np.concatenate(runs, axis=-1)).shape
    folded = np.zeros((*lead, *folded_shape(width)), channels.dtype)
    folded.reshape(*lead, -1)[..., :width] = channels
    return folded
