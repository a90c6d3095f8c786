"""LoRA. All adapters' ranks lie side by side, and each token keeps only its own adapter's.

That is two plain products for a weight, whichever adapters a step mixes, and it works beside any weight format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.parallel.rank import own_tokens
from vllm_ironwood.specs import LowRank

type Adapters = dict[str, LowRank]  # every slot's, by the weight's path in `QwenWeights`


@dataclass(frozen=True)
class Adapted:
    """Stands in for a weight during one forward pass."""

    base: Any
    updates: LowRank
    in_slot: Array  # bool[tokens, slots]

    def update(self, x: Array, *, layer: Array) -> Array:
        """x is all of the rank's tokens, or this device's own. The result is f32[tokens, outputs]."""
        in_slot = self.in_slot if len(x) == len(self.in_slot) else own_tokens(self.in_slot)
        ranks = dot(x, self.updates.a[layer].T)
        is_own = jnp.repeat(in_slot, ranks.shape[1] // in_slot.shape[1], axis=1)
        return dot(jnp.where(is_own, ranks, 0).astype(x.dtype), self.updates.b[layer])


def with_adapters[W](weights: W, adapters: Mapping[str, LowRank], in_slot: Array) -> W:
    def adapt(node: Any, path: str, updates: LowRank) -> Any:
        name, _, rest = path.partition(".")
        child = getattr(node, name)
        return replace(node, **{name: adapt(child, rest, updates) if rest else Adapted(child, updates, in_slot)})

    for path, updates in adapters.items():
        weights = adapt(weights, path, updates)
    return weights


def with_update[W](product: Callable[[W], Array], weight: W, x: Array, *, layer: Array) -> Array:
    """`product(weight)`, which multiplies x by it, plus each token's adapter's update."""
    if not isinstance(weight, Adapted):
        return product(weight)
    y = product(weight.base)
    return (y + weight.update(x, layer=layer).reshape(y.shape)).astype(y.dtype)


def set_adapter(adapters: Adapters, new: Adapters, slot: Array) -> Adapters:
    def write(stack: Array, own: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(stack, own, slot * own.shape[1], axis=1)

    return jax.tree.map(write, adapters, new)
