"""The second half of a layer: routed experts and a gated, shared one, or else an MLP. Weights are stacked by layer."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels import ExpertWeights, Matrix
from vllm_ironwood.kernels.expert_parallel import run_experts, run_own_experts
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.model.lora import with_update
from vllm_ironwood.model.mlp import MlpWeights, mlp
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.parallel.rank import add_up, all_tokens, layout_here, own_tokens
from vllm_ironwood.specs.model import ExpertsSpec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MoeWeights:
    router: Matrix  # never quantised
    experts: ExpertWeights
    shared: MlpWeights
    shared_gate: Array


def moe(weights: MoeWeights, x: Array, *, layer: Array, step: Step) -> tuple[Array, Array]:
    """x and the first result: [own tokens, hidden]. The second is each token's experts."""
    assert step.model.experts
    routing_weights, expert_ids = route(weights.router.values[layer], x, step.model.experts)
    expert_ids = jnp.where(own_tokens(step.batch.token_is_real(step.tokens))[:, None], expert_ids, -1)
    shards_tokens = layout_here().shards_tokens
    run = partial(run_experts if shards_tokens else run_own_experts, axes=ALL_AXES, kernels=step.kernels)
    routed = run(weights.experts, x, expert_ids=expert_ids, routing_weights=routing_weights, layer=layer)
    shared_score = with_update(lambda gate: dot(x, gate[layer]), weights.shared_gate, x, layer=layer)
    shared_gate = jax.nn.sigmoid(shared_score)[:, None]
    both = (routed + shared_gate * mlp(weights.shared, x, layer=layer, step=step)).astype(x.dtype)
    return both if shards_tokens else add_up(both, step.kernels), expert_ids


def route(router: Array, x: Array, spec: ExpertsSpec) -> tuple[Array, Array]:
    """Return each token's routing weights and expert ids, both [tokens, top_k]."""
    # Rounding scores to bfloat16 would create ties that change which experts win.
    scores = dot(x, router)
    best, expert_ids = jax.lax.top_k(scores, spec.top_k)
    if spec.renormalises:
        return jax.nn.softmax(best), expert_ids
    return jnp.exp(best - jax.nn.logsumexp(scores, axis=1, keepdims=True)), expert_ids


FeedForwardWeights = MoeWeights | MlpWeights


def feed_forward(weights: FeedForwardWeights, x: Array, *, layer: Array, step: Step) -> tuple[Array, Array | None]:
    if isinstance(weights, MoeWeights):
        return moe(weights, x, layer=layer, step=step)
    return add_up(mlp(weights, all_tokens(x, step.kernels), layer=layer, step=step), step.kernels), None
