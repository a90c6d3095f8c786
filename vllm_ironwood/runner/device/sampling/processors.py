"""The sampling parameters that treat some tokens differently from others, and the history that they need.

Only a request that has such processors sets its rows of the tables. Any other ignores what an earlier one left there.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.model.vocabulary import own_token_ids
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.device.sampling.metadata import SamplingMetadata
from vllm_ironwood.runner.device.sampling.thinking import Thinking
from vllm_ironwood.runner.device.sampling.words import Words
from vllm_ironwood.runner.plan import NewRequest
from vllm_ironwood.specs import Deployment


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitsProcessors:
    """The arrays are [seqs, vocabulary], in JAX or in NumPy."""

    bias: Any  # minus infinity for a token that is never allowed
    output_counts: Any
    in_prompt: Any
    is_stop: Any
    bad_words: Words
    thinking: Thinking | None = None  # only in the steps in which a request has a budget

    @classmethod
    def abstract(cls, shapes: Shapes, seqs: int) -> "LogitsProcessors":
        def table(dtype: Any) -> Any:
            return shapes.array(seqs, shapes.deployment.padded_vocab, dtype=dtype, split=1)

        bad_words = Words.abstract(shapes, seqs, capacity=shapes.deployment.bad_word_tokens)
        return cls(table(jnp.float32), table(jnp.int32), table(bool), table(bool), bad_words)

    @classmethod
    def of(cls, request: NewRequest, deployment: Deployment) -> "LogitsProcessors":
        """One request's."""
        sampling = request.sampling
        vocab = deployment.padded_vocab
        prompt = request.token_ids[: request.prompt_length]
        output = request.token_ids[request.prompt_length :]

        def counts(token_ids: Any) -> np.ndarray:
            return np.bincount(np.fromiter(token_ids, np.int64), minlength=vocab)[None, :vocab].astype(np.int32)

        bias = np.zeros((1, vocab), np.float32)
        bias[0, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        if sampling.allowed_token_ids:
            bias[counts(sampling.allowed_token_ids) == 0] = -np.inf
        bias[counts(word[0] for word in sampling.bad_words if len(word) == 1) > 0] = -np.inf
        longer_words = [word for word in sampling.bad_words if len(word) > 1]
        bad_words = Words.of(longer_words, output=output, capacity=deployment.bad_word_tokens)
        return cls(bias, counts(output), counts(prompt) > 0, counts(sampling.stop_token_ids) > 0, bad_words)

    def apply(self, logits: Array, metadata: SamplingMetadata, *, positions: Array, applies: Array) -> Array:
        """In vLLM's order: bias, penalties, bans, thinking budget. `positions` and `applies` are [seqs, 1]."""
        scores = logits + self.bias
        repeated = jnp.where(scores > 0, scores / metadata.repetition_penalty, scores * metadata.repetition_penalty)
        scores = jnp.where(self.in_prompt | (self.output_counts > 0), repeated, scores)
        scores -= metadata.frequency_penalty * self.output_counts + metadata.presence_penalty * (self.output_counts > 0)
        scores = self.bad_words.rule_out(scores, own_token_ids(logits.shape[1]), applies=applies)
        # A grammar that is complete allows nothing but a stop, and then outranks min_tokens.
        can_go_on = lax.pmax(jnp.where(self.is_stop, -jnp.inf, scores).max(axis=1, keepdims=True), ALL_AXES) > -jnp.inf
        too_soon = (positions < metadata.min_length) & (can_go_on | (metadata.has_grammar == 0))
        scores = jnp.where(self.is_stop & too_soon, -jnp.inf, scores)
        if self.thinking:
            scores = _force(self.thinking.forced_tokens(), scores, logits=logits)
        return jnp.where(applies, scores, logits)

    def after(self, tokens: Array, *, sampled: Array) -> "LogitsProcessors":
        """tokens: i32[seqs, 1], which count where `sampled`."""
        is_token = sampled & (own_token_ids(self.bias.shape[1]) == tokens)
        bad_words = self.bad_words.after(tokens, sampled=sampled)
        thinking = self.thinking.after(tokens, sampled=sampled) if self.thinking else None
        return replace(self, output_counts=self.output_counts + is_token, bad_words=bad_words, thinking=thinking)


def _force(tokens: Array, scores: Array, *, logits: Array) -> Array:
    """A forced token outranks every processor. It waits while a grammar has ruled it out of `logits`."""
    is_token = own_token_ids(logits.shape[1]) == tokens
    is_forced = lax.pmax(jnp.where(is_token, logits, -jnp.inf).max(axis=1, keepdims=True), ALL_AXES) > -jnp.inf
    # NaN and infinity stay, so that they still fail the request.
    return jnp.where(is_forced, jnp.where(is_token | ~(logits < jnp.inf), logits, -jnp.inf), scores)


def set_processors[P: (LogitsProcessors, Thinking)](processors: P, new: P, req_idx: Array) -> P:
    return jax.tree.map(lambda table, row: lax.dynamic_update_slice_in_dim(table, row, req_idx, 0), processors, new)
