"""The second half of a layer: a mixture of experts, or a dense model's MLP."""

from jax import Array

from vllm_ironwood.model.mlp import MlpWeights, mlp
from vllm_ironwood.model.moe import MoeWeights, moe
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.rank import add_up, all_tokens

FeedForwardWeights = MoeWeights | MlpWeights


def feed_forward(weights: FeedForwardWeights, x: Array, *, layer: Array, step: Step) -> Array:
    if isinstance(weights, MoeWeights):
        return moe(weights, x, layer=layer, step=step)
    return add_up(mlp(weights, all_tokens(x, step.kernels), layer=layer, step=step), step.kernels)
