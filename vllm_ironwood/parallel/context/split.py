"""How a chunk is split over a group of ranks, as one device sees it inside `shard_map`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from vllm_ironwood.kernels import RaggedBatch


class Slices(NamedTuple):
    """Arrays by rank. The prompt's own rank, the owner, has the last slice, and the others follow their order.

    The owner's slice is the last sequence of its batch, so sampling and drafting find the chunk's last token there.
    Another rank's slice follows its batch, and may be empty.
    """

    slice_tokens: Any
    slice_context: Any  # the prompt's tokens before the slice
    slice_owner: Any  # a rank; in a group that splits nothing it does not matter


@dataclass(frozen=True)
class Split:
    groups: list[list[int]]  # of ranks
    tokens: Array  # i32[group]
    context: Array  # i32[group]
    member: Array  # this rank's index in its group, as is the next
    owner: Array
    start: Array  # of this rank's slice, among its tokens
    seq: Array  # on the owner, the prompt's index in the batch
    longest: Array  # where the chunk ends in its prompt, in the group in which that is furthest

    @classmethod
    def of(cls, slices: Slices, batch: RaggedBatch, *, size: int) -> "Split":
        group, member = jnp.divmod(lax.axis_index("dp"), size)
        tokens, context, owners = (field.reshape(-1, size)[group] for field in slices)
        owner = owners[0] % size
        return cls(
            groups=[list(range(first, first + size)) for first in range(0, lax.axis_size("dp"), size)],
            tokens=tokens,
            context=context,
            member=member,
            owner=owner,
            start=batch.starts[-1] - jnp.where(member == owner, tokens[member], 0),
            seq=jnp.maximum(batch.num_seqs - 1, 0),
            longest=(slices.slice_context + slices.slice_tokens).max(),
        )

    @property
    def size(self) -> int:
        return len(self.groups[0])

    @property
    def is_owner(self) -> Array:
        return (self.member == self.owner) & (self.tokens[self.owner] > 0)

    @property
    def chunk_context(self) -> Array:
        return self.context[self.owner] + self.tokens[self.owner] - self.tokens.sum()

    def with_slice(self, batch: RaggedBatch) -> RaggedBatch:
        """The rank's batch with its slice as one more sequence, after any padding ones. It gives the positions."""
        return replace(
            batch,
            starts=jnp.append(jnp.minimum(batch.starts, self.start), self.start + self.tokens[self.member]),
            context=jnp.append(batch.context, self.context[self.member]),
            req_indices=jnp.append(batch.req_indices, batch.req_indices[self.seq]),
            num_seqs=batch.num_seqs - self.is_owner,
        )

    def own_slice(self, x: Array) -> Array:
        """The rank's tokens, with the slice moved to the front."""
        return jnp.roll(x, -self.start, axis=0)

    def join(self, others: Array, own_slice: Array) -> Array:
        """The results for the rank's other sequences, and then those for its slice."""
        is_before = jnp.arange(len(others)) < self.start
        return jnp.where(is_before[:, None], others, jnp.roll(own_slice, self.start, axis=0))

    def all_gather(self, x: Array) -> Array:
        return lax.all_gather(x, "dp", axis_index_groups=self.groups)

    def all_to_all(self, x: Array) -> Array:
        """x[i] goes to member i, and the result's entry i comes from it."""
        return lax.all_to_all(x, "dp", 0, 0, axis_index_groups=self.groups)

    def broadcast(self, x: Array) -> Array:
        """The owner's `x`, bit for bit: a sum of integers, to which the others add zeros."""
        words = jnp.where(self.is_owner, x.view(jnp.uint32), 0)
        return lax.psum(words, "dp", axis_index_groups=self.groups).view(x.dtype)


def without_slice(batch: RaggedBatch) -> RaggedBatch:
    """The other sequences of a batch from `Split.with_slice`."""
    return replace(batch, starts=batch.starts[:-1], context=batch.context[:-1], req_indices=batch.req_indices[:-1])


def one_prefill(tokens: Array, *, context: Array, req_idx: Array | int = 0) -> RaggedBatch:
    """With no tokens, it is an empty batch."""
    return RaggedBatch(
        starts=jnp.array([0, tokens], jnp.int32),
        context=jnp.array([context], jnp.int32),
        req_indices=jnp.array([req_idx], jnp.int32),
        num_decodes=jnp.int32(0),
        num_seqs=jnp.int32(tokens > 0),
    )
