"""The whole model. Layers run in a loop over stacked weights, so a program's size does not grow with the depth."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from vllm_ironwood.kernels import PagedCache, RecurrentCache, StateSlots
from vllm_ironwood.model.attention import AttentionWeights, attention
from vllm_ironwood.model.delta_net import DeltaNetWeights, delta_net
from vllm_ironwood.model.draft import DraftWeights
from vllm_ironwood.model.moe import FeedForwardWeights, feed_forward
from vllm_ironwood.model.norm import centred_norm, input_norm
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.step import Step
from vllm_ironwood.model.vision import VisionWeights
from vllm_ironwood.model.vocabulary import VocabularyWeights
from vllm_ironwood.parallel.rank import all_tokens
from vllm_ironwood.specs import Deployment

type Carry = tuple[Array, RecurrentCache, PagedCache]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QwenWeights:
    vocabulary: VocabularyWeights
    mixer_norm: Array
    delta_net: DeltaNetWeights
    attention: AttentionWeights
    feed_forward_norm: Array
    feed_forward: FeedForwardWeights
    final_norm: Array
    draft: DraftWeights | None = None
    vision: VisionWeights | None = None

    @classmethod
    def abstract(cls, deployment: Deployment, mesh: Mesh) -> "QwenWeights":
        shapes = Shapes(deployment, mesh)
        return cls.of({weight.path: shapes.weight(weight) for weight in deployment.weights})

    @classmethod
    def of(cls, by_path: Mapping[str, Any]) -> "QwenWeights":
        """From each matrix or array, by its path in `specs/weights.py`."""
        fields: dict[str, Any] = {}
        for path, weight in by_path.items():
            *parents, name = path.split(".")
            reduce(lambda node, parent: node.setdefault(parent, {}), parents, fields)[name] = weight
        return _build(cls, fields)


def _build(annotation: Any, node: Any) -> Any:
    """Turn nested dicts into the annotated dataclasses. Of a union, take the one that has a field for every key."""
    if not isinstance(node, dict):
        return node
    cls = next(cls for cls in get_args(annotation) or [annotation] if node.keys() <= cls.__annotations__.keys())
    return cls(**{name: _build(cls.__annotations__[name], child) for name, child in node.items()})


def decoder(
    weights: QwenWeights, states: RecurrentCache, pages: PagedCache, x: Array, *, state_slots: StateSlots, step: Step
) -> Carry:
    """Take embeddings x [own tokens, hidden] through every layer and the final norm, to [tokens, hidden]."""
    block_layers = step.model.block_layers
    norm = partial(input_norm, eps=step.model.norm_eps)

    def add_feed_forward(layer: Array, x: Array) -> Array:
        return x + feed_forward(weights.feed_forward, norm(weights.feed_forward_norm[layer], x), layer=layer, step=step)

    def delta_net_layer(block: Array, index: Array, carry: Carry) -> Carry:
        x, states, pages = carry
        layer = block * block_layers + index
        normed = norm(weights.mixer_norm[layer], x)
        mixed, states = delta_net(
            weights.delta_net, states, normed, layer=layer - block, state_slots=state_slots, step=step
        )
        return add_feed_forward(layer, x + mixed), states, pages

    def attention_layer(block: Array, carry: Carry) -> Carry:
        x, states, pages = carry
        layer = (block + 1) * block_layers - 1
        normed = norm(weights.mixer_norm[layer], x)
        mixed, pages = attention(weights.attention, pages, normed, layer=block, cache_layer=block, step=step)
        return add_feed_forward(layer, x + mixed), states, pages

    def whole_block(block: Array, carry: Carry) -> Carry:
        return attention_layer(block, lax.fori_loop(0, block_layers - 1, partial(delta_net_layer, block), carry))

    blocks, left_over = divmod(step.model.layers, block_layers)
    carry = lax.fori_loop(0, blocks, whole_block, (x, states, pages))
    if left_over:
        carry = lax.fori_loop(0, left_over, partial(delta_net_layer, jnp.int32(blocks)), carry)
    x, states, pages = carry
    return all_tokens(centred_norm(weights.final_norm, x, eps=step.model.norm_eps), step.kernels), states, pages
