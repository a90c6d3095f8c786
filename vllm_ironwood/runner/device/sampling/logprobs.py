"""Logprobs, as one device computes them. The two programs compute the logits again, so other steps pay nothing.

Processed logprobs need the logits as the sampler had them, so the sampling program computes those itself.
"""

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.model.vocabulary import VocabularyWeights, logits_of, own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.sampling.top import pick, top_logits
from vllm_ironwood.runner.plan import Logprobs, Scores
from vllm_ironwood.specs import MAX_LOGPROB_TOKEN_IDS, Deployment

RULED_OUT = -1e38


def logprobs(
    vocabulary: VocabularyWeights, hidden: Array, indices: Array, targets: Array, *, deployment: Deployment
) -> Logprobs:
    """Score the token `targets[i]` after the hidden state `indices[i]` of i's rank, before any logits processor."""
    return _score_with_likeliest(
        logits_of(vocabulary, hidden, indices, vocab=deployment.model.vocab), targets, deployment
    )


def token_logprobs(
    vocabulary: VocabularyWeights, hidden: Array, indices: Array, token_ids: Array, *, deployment: Deployment
) -> Array:
    """Likewise, for each of the tokens `token_ids[i]`."""
    return _score_tokens(logits_of(vocabulary, hidden, indices, vocab=deployment.model.vocab), token_ids, deployment)


def processed_scores(logits: Array, targets: Array, token_ids: Array, *, deployment: Deployment) -> Scores:
    """Where few tokens can be drawn, the likeliest include some that cannot, but never the vocabulary's padding."""
    is_real = own_token_ids(logits.shape[1]) < deployment.model.vocab
    likeliest = _score_with_likeliest(jnp.where(is_real, jnp.maximum(logits, RULED_OUT), logits), targets, deployment)
    values = jnp.where(likeliest.values <= RULED_OUT, -jnp.inf, likeliest.values)
    of_token_ids = lax.cond(
        (token_ids >= 0).any(),
        lambda: _score_tokens(logits, token_ids, deployment),
        lambda: jnp.zeros(token_ids.shape, jnp.float32),
    )
    return Scores(likeliest._replace(values=values), of_token_ids)


def room_for_scores(shape: tuple[int, ...], deployment: Deployment) -> Scores:
    """Zeros, for a stack of what `processed_scores` returns."""
    wide = *shape, 1 + max(deployment.max_logprobs, 1)
    likeliest = Logprobs(jnp.zeros(wide, jnp.int32), jnp.zeros(wide, jnp.float32), jnp.zeros(shape, jnp.int32))
    return Scores(likeliest, jnp.zeros((*shape, MAX_LOGPROB_TOKEN_IDS), jnp.float32))


def _score_with_likeliest(logits: Array, targets: Array, deployment: Deployment) -> Logprobs:
    count = max(deployment.max_logprobs, 1)
    top, top_ids = top_logits(logits, count, named=count)
    peak = top[:, :1]
    targets = targets[:, None]
    own_target = jnp.where(own_token_ids(logits.shape[1]) == targets, logits, 0).sum(axis=1, keepdims=True)
    target, total = lax.psum((own_target, jnp.exp(logits - peak).sum(axis=1, keepdims=True)), ALL_AXES)
    token_ids = jnp.concatenate([targets, top_ids], axis=1)
    values = jnp.concatenate([target, top], axis=1)
    return Logprobs(
        token_ids=token_ids,
        values=values if deployment.returns_logits else values - peak - jnp.log(total),
        ranks=lax.psum((logits >= target).sum(axis=1), ALL_AXES),
    )


def _score_tokens(logits: Array, token_ids: Array, deployment: Deployment) -> Array:
    """A token id of -1 is padding, and scores minus infinity."""
    columns = token_ids - own_token_ids(logits.shape[1])[0]
    is_here = (columns >= 0) & (columns < logits.shape[1])
    values = lax.pmax(jnp.where(is_here, pick(logits, columns), -jnp.inf), ALL_AXES)
    if deployment.returns_logits:
        return values
    peak = lax.pmax(logits.max(axis=1, keepdims=True), ALL_AXES)
    return values - peak - jnp.log(lax.psum(jnp.exp(logits - peak).sum(axis=1, keepdims=True), ALL_AXES))
