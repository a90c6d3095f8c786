"""The whole model. Layers run in a loop over stacked weights, so a program's size does not grow with the depth."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, get_args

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


class Carry(NamedTuple):
    """What passes from layer to layer."""

    x: Array
    states: RecurrentCache
    pages: PagedCache
    expert_ids: Array | None = None  # i32[layers, own tokens, top_k], if the routing is to be returned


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


def decoder(weights: QwenWeights, carry: Carry, *, state_slots: StateSlots, step: Step) -> Carry:
    """Take embeddings [own tokens, hidden] through every layer and the final norm, to [tokens, hidden]."""
    block_layers = step.model.block_layers
    norm = partial(input_norm, eps=step.model.norm_eps)

    def add_feed_forward(layer: Array, carry: Carry) -> Carry:
        normed = norm(weights.feed_forward_norm[layer], carry.x)
        fed, expert_ids = feed_forward(weights.feed_forward, normed, layer=layer, step=step)
        if carry.expert_ids is not None:
            carry = carry._replace(expert_ids=carry.expert_ids.at[layer].set(expert_ids))
        return carry._replace(x=carry.x + fed)

    def delta_net_layer(block: Array, index: Array, carry: Carry) -> Carry:
        layer = block * block_layers + index
        normed = norm(weights.mixer_norm[layer], carry.x)
        mixed, states = delta_net(
            weights.delta_net, carry.states, normed, layer=layer - block, state_slots=state_slots, step=step
        )
        return add_feed_forward(layer, carry._replace(x=carry.x + mixed, states=states))

    def attention_layer(block: Array, carry: Carry) -> Carry:
        layer = (block + 1) * block_layers - 1
        normed = norm(weights.mixer_norm[layer], carry.x)
        mixed, pages = attention(weights.attention, carry.pages, normed, layer=block, cache_layer=block, step=step)
        return add_feed_forward(layer, carry._replace(x=carry.x + mixed, pages=pages))

    def whole_block(block: Array, carry: Carry) -> Carry:
        return attention_layer(block, lax.fori_loop(0, block_layers - 1, partial(delta_net_layer, block), carry))

    blocks, left_over = divmod(step.model.layers, block_layers)
    carry = lax.fori_loop(0, blocks, whole_block, carry)
    if left_over:
        carry = lax.fori_loop(0, left_over, partial(delta_net_layer, jnp.int32(blocks)), carry)
    return carry._replace(
        x=all_tokens(centred_norm(weights.final_norm, carry.x, eps=step.model.norm_eps), step.kernels)
    )
