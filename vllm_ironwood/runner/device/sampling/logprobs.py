"""The logprobs program, as one device runs it. It computes the logits again, so other steps pay nothing for it."""

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.model.vocabulary import VocabularyWeights, logits_of, own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.sampling.top import top_logits
from vllm_ironwood.runner.plan import Logprobs
from vllm_ironwood.specs import Deployment


def logprobs(
    vocabulary: VocabularyWeights, hidden: Array, indices: Array, targets: Array, *, deployment: Deployment
) -> Logprobs:
    """Score the token `targets[i]` after the hidden state `indices[i]` of i's rank, before any logits processor."""
    logits = logits_of(vocabulary, hidden, indices, vocab=deployment.model.vocab)
    count = max(deployment.max_logprobs, 1)
    top, top_ids = top_logits(logits, count, named=count)
    peak = top[:, :1]
    targets = targets[:, None]
    own_target = jnp.where(own_token_ids(logits.shape[1]) == targets, logits, 0).sum(axis=1, keepdims=True)
    target, total = lax.psum((own_target, jnp.exp(logits - peak).sum(axis=1, keepdims=True)), ALL_AXES)
    return Logprobs(
        token_ids=jnp.concatenate([targets, top_ids], axis=1),
        values=jnp.concatenate([target, top], axis=1) - peak - jnp.log(total),
        ranks=lax.psum((logits >= target).sum(axis=1), ALL_AXES),
    )
