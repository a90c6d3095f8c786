"""The sampling program, as one device runs it. Logits never leave their device; only a few numbers per request do."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.model.vocabulary import VocabularyWeights, logits_of
from vllm_ironwood.parallel.mesh import ALL_AXES
from vllm_ironwood.runner.batch import Batch
from vllm_ironwood.runner.device.progress import Progress
from vllm_ironwood.runner.device.sampling.cutoff import cutoff
from vllm_ironwood.runner.device.sampling.draw import draw
from vllm_ironwood.runner.device.sampling.grammar import allowed_tokens
from vllm_ironwood.runner.device.sampling.logprobs import processed_scores, room_for_scores
from vllm_ironwood.runner.device.sampling.metadata import SamplingMetadata
from vllm_ironwood.runner.device.sampling.processors import LogitsProcessors
from vllm_ironwood.runner.device.sampling.top import by_group, pick, top_logits
from vllm_ironwood.runner.plan import NO_TOKEN, NOT_A_NUMBER, NOT_SAMPLED, Scores
from vllm_ironwood.specs import Deployment

SMALL_TOP_K = 32  # up to here top-k needs no search; Qwen recommends 20


class Choice(NamedTuple):
    tokens: Array  # i32[seqs, 1]: a token, or the reason why there is none
    logits: Array  # after the processors
    peak: Array  # [seqs, 1], as is the next
    cutoff: Array

    def processed(self, metadata: SamplingMetadata, *, shifted: bool) -> Array:
        """The logits that the token was drawn from. As in vLLM, a greedy request's have no temperature or cutoff."""
        logits = self.logits - self.peak if shifted else self.logits
        drawn_from = jnp.where(self.logits >= self.cutoff, logits / metadata.temperature, -jnp.inf)
        return jnp.where(metadata.temperature == 0, logits, drawn_from)


def sample(
    processors: LogitsProcessors,
    vocabulary: VocabularyWeights,
    hidden: Array,
    masks: Array,
    progress: Progress,
    packed: Array,
    logprob_token_ids: Array | None,
    *,
    deployment: Deployment,
) -> tuple[LogitsProcessors, Progress, tuple[Array, ...], list[Scores]]:
    """The last two results hold, for each token of a decode, every request's sample after it and its processed scores.

    Those scores, and `logprob_token_ids`, are there only if the deployment returns processed logprobs.

    A draft is accepted if it is the very token that is sampled in its place, so drafts change no request's text.
    """
    batch = Batch.view(packed, deployment)
    metadata = SamplingMetadata.view(batch.sampling_metadata)
    first_position = jnp.where(batch.prefill_end > 0, batch.prefill_end, progress.computed + 1)

    type Carry = tuple[Array, Array, LogitsProcessors, Array, Scores | None]

    def sample_one(carry: Carry) -> Carry:
        offset, going, processors, sampled, scores = carry
        logits = partial(logits_of, vocabulary, hidden, batch.sample_index + offset, vocab=deployment.model.vocab)
        positions = jnp.where(going, first_position + offset, 0)[:, None]
        own_masks = lax.dynamic_slice_in_dim(masks, offset * deployment.total_seqs, deployment.total_seqs)
        processors, choice = _process_and_choose(processors, logits, own_masks, metadata, positions=positions)
        tokens = choice.tokens[:, 0]
        if logprob_token_ids is not None:
            processed = choice.processed(metadata, shifted=not deployment.returns_logits)
            own_scores = processed_scores(processed, tokens, logprob_token_ids, deployment=deployment)
            scores = jax.tree.map(lambda stack, own: stack.at[offset].set(own), scores, own_scores)
        sampled = sampled.at[offset].set(jnp.where(going, tokens, NOT_SAMPLED))
        going &= (offset + 1 < batch.samples) & (tokens == progress.tokens[:, offset + 1])
        return offset + 1, going, processors, sampled, scores

    shape = (deployment.decode_tokens, deployment.total_seqs)
    scores = None if logprob_token_ids is None else room_for_scores(shape, deployment)
    carry = jnp.int32(0), batch.samples > 0, processors, jnp.full(shape, NOT_SAMPLED, jnp.int32), scores
    *_, processors, sampled, scores = (
        lax.while_loop(lambda carry: carry[1].any(), sample_one, carry) if deployment.drafts else sample_one(carry)
    )
    # A request that failed moves on too, since its next step may be launched already.
    accepted = jnp.maximum((sampled >= 0).sum(axis=0) - 1, 0)
    last = jnp.where(batch.samples > 0, pick(sampled.T, accepted[:, None])[:, 0], progress.tokens[:, 0])
    computed = jnp.where(batch.samples > 0, first_position + accepted, progress.computed)
    by_token = [jax.tree.map(itemgetter(i), scores) for i in range(deployment.decode_tokens)] if scores else []
    return processors, Progress(progress.tokens.at[:, 0].set(last), computed), tuple(sampled), by_token


def _process_and_choose(
    processors: LogitsProcessors,
    raw_logits: Callable[[], Array],
    masks: Array,
    metadata: SamplingMetadata,
    *,
    positions: Array,
) -> tuple[LogitsProcessors, Choice]:
    """`positions` is 0 for a request that samples nothing, and its processors stay as they are."""
    # Each of these passes over arrays as large as the logits, so it runs only in the steps that need it.
    masked = (positions > 0) & (metadata.has_grammar > 0)
    applies = (positions > 0) & (metadata.has_processors > 0)

    def processed_logits() -> Array:
        logits = jnp.where(masked & ~allowed_tokens(masks), -jnp.inf, raw_logits())
        apply = partial(processors.apply, metadata=metadata, positions=positions, applies=applies)
        return lax.cond(applies.any(), apply, _same, logits)

    # The logits are made inside the branches, because one that only passed them on would copy them.
    choice = choose(lax.cond((masked | applies).any(), processed_logits, raw_logits), metadata, positions=positions)
    tokens = choice.tokens
    after = lax.cond(applies.any(), lambda old: old.after(tokens, sampled=applies & (tokens >= 0)), _same, processors)
    return after, choice


def choose(logits: Array, metadata: SamplingMetadata, *, positions: Array) -> Choice:
    top, top_ids = top_logits(logits, SMALL_TOP_K, named=1)
    peak = top[:, :1]
    greedy = metadata.temperature == 0
    least = cutoff(logits, top, metadata, draws=(positions > 0) & ~greedy)
    drawn = draw(logits, metadata, peak=peak, cutoff=least, positions=positions)
    # The comparison is false for NaN too.
    broken = lax.psum((~(by_group(jnp.max, logits) < jnp.inf)).sum(axis=1, keepdims=True), ALL_AXES) > 0
    tokens = jnp.select([broken, peak == -jnp.inf, greedy], [NOT_A_NUMBER, NO_TOKEN, top_ids], drawn)
    return Choice(tokens, logits, peak, least)


def _same[T](value: T) -> T:
    return value
