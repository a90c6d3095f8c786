"""Gated DeltaNet, the linear attention of most layers. Weights are stacked over those layers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from vllm_ironwood.kernels import Matrix, RecurrentCache, StateSlots
from vllm_ironwood.kernels.projection.reference import dot
from vllm_ironwood.model.lora import with_update
from vllm_ironwood.model.norm import by_head, rms_norm
from vllm_ironwood.model.step import Step
from vllm_ironwood.parallel.rank import add_up, all_tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaNetWeights:
    qkv: Matrix
    gate: Matrix
    out: Matrix
    conv: Matrix  # never held quantised, nor are the next three
    beta_and_time_step: Matrix
    time_step_bias: Matrix
    log_decay_rate: Matrix
    out_norm: Array


def delta_net(
    weights: DeltaNetWeights, cache: RecurrentCache, x: Array, *, layer: Array, state_slots: StateSlots, step: Step
) -> tuple[Array, RecurrentCache]:
    """x and the result: [own tokens, hidden]."""
    project = partial(step.project, layer=layer)
    x = all_tokens(x, step.kernels)
    both = with_update(lambda matrix: dot(x, matrix.values[layer]), weights.beta_and_time_step, x, layer=layer)
    beta, time_step = jnp.split(both, 2, axis=1)
    time_step = jax.nn.softplus(time_step + weights.time_step_bias.values[layer])
    mixed, cache = step.kernels.gated_delta(
        cache,
        project(weights.qkv, x),
        conv_weight=weights.conv.values[layer],
        log_decay=-jnp.exp(weights.log_decay_rate.values[layer]) * time_step,
        beta=jax.nn.sigmoid(beta),
        layer=layer,
        batch=step.batch,
        slots=state_slots,
    )
    heads = by_head(mixed, step.model.delta_net.value_dim)
    normed = rms_norm(weights.out_norm[layer], heads, eps=step.model.norm_eps).reshape(mixed.shape)
    gate = jax.nn.silu(project(weights.gate, x).astype(jnp.float32))
    return add_up(project(weights.out, (normed * gate).astype(x.dtype)), step.kernels), cache
