"""The two programs that follow sampling when drafts are on, as one device runs them."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels import Kernels, PagedCache, RaggedBatch
from vllm_ironwood.model.draft import draft_head, store_draft_keys
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.model.step import Step
from vllm_ironwood.model.vocabulary import embed, logits_of
from vllm_ironwood.runner.batch import Batch
from vllm_ironwood.runner.device.caches import Caches
from vllm_ironwood.runner.device.forward import own_step
from vllm_ironwood.runner.device.progress import Progress, global_req_indices, is_decode, look_up
from vllm_ironwood.runner.device.sampling.top import likeliest
from vllm_ironwood.specs import Deployment


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checked:
    """A step that has been sampled."""

    packed: Array
    hidden: Array
    sampled: tuple[Array, ...]
    before: Progress
    after: Progress

    def following_ids(self, batch: Batch) -> Array:
        """i32[ranks, tokens]. After a rejected draft they are no tokens, and what they leave is overwritten unread."""
        return look_up(batch.following_ids, jnp.stack(self.sampled, axis=1))


def draft_keys(
    caches: Caches,
    weights: QwenWeights,
    checked: Checked,
    *,
    tokens: int,
    splits: bool,
    deployment: Deployment,
    kernels: Kernels,
) -> Caches:
    """Give the draft head the keys and values of all the step's tokens, from the model's true hidden states."""
    assert weights.draft
    batch = Batch.view(checked.packed, deployment)
    seqs = checked.before.own_sequences(batch)
    step = own_step(
        batch, seqs, caches.page_table, tokens=tokens, splits=splits, deployment=deployment, kernels=kernels
    )
    following = embed(weights.vocabulary, checked.following_ids(batch)[:, :tokens], caches.encoder_cache)
    pages = store_draft_keys(
        weights.draft, caches.pages, hidden=checked.hidden[:tokens], following=following, step=step
    )
    return replace(caches, pages=pages)


def draft(
    caches: Caches, weights: QwenWeights, checked: Checked, *, deployment: Deployment, kernels: Kernels
) -> tuple[Caches, Progress]:
    """From each sequence's last accepted token, let the head run on by itself, taking its likeliest token each time."""
    batch = Batch.view(checked.packed, deployment)
    rank = lax.axis_index("dp")
    req_indices = global_req_indices(batch)
    contexts = checked.before.contexts(batch)
    accepted = jnp.where(is_decode(batch), checked.after.computed[req_indices] - contexts, jnp.diff(batch.starts))
    last = batch.starts[:, :-1] + accepted - 1
    count = batch.num_seqs[rank]
    starts = jnp.minimum(jnp.arange(deployment.max_num_seqs + 1), count)
    every_seq = jnp.indices(req_indices.shape)[1]
    padding = deployment.padded(deployment.max_num_seqs) - deployment.max_num_seqs
    own_last = jnp.pad(last[rank], (0, padding))
    shifts = batch.own_shifts(deployment.token_buckets[-1])[:, own_last]

    type Carry = tuple[PagedCache, Array, Array]

    def guess(carry: Carry, depth: Array) -> tuple[Carry, Array]:
        assert weights.draft
        pages, hidden, token_ids = carry
        # At the longest allowed length a request gets no more pages, and its further drafts are never checked.
        positions = jnp.minimum(contexts + accepted - 1 + depth, batch.room - 1)[rank]
        seqs = RaggedBatch(starts, positions, batch.req_indices[rank], num_decodes=count, num_seqs=count)
        step = Step.of(deployment.model, kernels, seqs, caches.page_table, shifts=shifts)
        following = embed(weights.vocabulary, jnp.pad(token_ids, [(0, 0), (0, padding)]), caches.encoder_cache)
        hidden, pages = draft_head(weights.draft, pages, hidden=hidden, following=following, step=step)
        logits = logits_of(weights.vocabulary, hidden, every_seq, vocab=deployment.model.vocab)
        token_ids = likeliest(logits).reshape(req_indices.shape)
        return (pages, hidden, token_ids), token_ids

    hidden = checked.hidden[own_last]
    first = caches.pages, hidden, jnp.take_along_axis(checked.following_ids(batch), last, axis=1, mode="clip")
    (pages, _, _), drafts = lax.scan(guess, first, jnp.arange(deployment.drafts))
    next_tokens = checked.after.tokens.at[req_indices, 1:].set(jnp.moveaxis(drafts, 0, -1), mode="drop")
    return replace(caches, pages=pages), replace(checked.after, tokens=next_tokens)
