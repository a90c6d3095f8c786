"""LoRA: which weights an adapter may change, and the shapes in which the devices hold adapters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_ironwood.specs.arrays import ArraySpec
from vllm_ironwood.specs.weight import MatrixSpec, WeightSpec

ADAPTABLE = frozenset(
    {
        *(f"attention.{name}" for name in ("query", "gate", "key", "value", "out")),
        *(f"delta_net.{name}" for name in ("qkv", "gate", "beta_and_time_step", "out")),
        *(f"feed_forward.{name}" for name in ("gate", "up", "down")),
        *(f"feed_forward.shared.{name}" for name in ("gate", "up", "down")),
        "feed_forward.shared_gate",
    }
)


class LowRank(NamedTuple):
    """A weight's update, `a.T @ b`, with the adapter's scale multiplied in. Unused ranks are zeros.

    Under tensor parallelism both follow the weight: if it is sharded, the devices' stacks lie end to end.
    """

    a: Any  # [layers, ranks, inputs]
    b: Any  # [layers, ranks, outputs]


@dataclass(frozen=True, eq=False)
class Adapter:
    """One adapter in host memory, as the devices take it."""

    key: str  # a hash of the content
    updates: dict[str, LowRank]  # for every adaptable weight, by its path


@dataclass(frozen=True)
class LoraSpec:
    slots: int  # the adapters that a step may hold
    rank: int

    def arrays(self, weight: WeightSpec, dtype: str, *, slots: int) -> LowRank:
        """On one device. A weight that is several stored matrices has `rank` ranks for each of them in a slot."""
        outputs, inputs = weight.sides if isinstance(weight, MatrixSpec) else (1, *weight.shape)
        stack = len(weight.layers), slots * len(weight.names) * self.rank
        return LowRank(ArraySpec((*stack, inputs), dtype), ArraySpec((*stack, outputs), dtype))
