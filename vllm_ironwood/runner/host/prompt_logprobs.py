"""Collects the scores of a prompt's positions, chunk by chunk: of its own tokens, or of those that a request names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vllm_ironwood.runner.plan import Logprobs, NewRequest
from vllm_ironwood.specs import Deployment, round_up


@dataclass(frozen=True)
class PromptScores:
    """Row i of `targets` and of `results` is for the token that follows position `positions[i]`."""

    request_id: str
    positions: range
    targets: np.ndarray  # what the program is asked to score
    results: Any  # shaped as the program's, but only as wide as the request wants

    @classmethod
    def wanted_by(cls, request: NewRequest) -> dict[str, "PromptScores"]:
        """By the program that computes them. A request that has generated anything got them before it was preempted."""
        sampling = request.sampling
        positions = range(sampling.prompt_logprobs_start, request.prompt_length - 1)
        wanted = {}
        if sampling.prompt_logprobs is not None:
            shape = len(positions), 1 + sampling.prompt_logprobs
            results = Logprobs(np.empty(shape, np.int32), np.empty(shape, np.float32), np.empty(shape[0], np.int32))
            targets = np.array(request.token_ids[positions.start + 1 :], np.int32)
            wanted["logprobs"] = cls(request.id, positions, targets, results)
        if (token_ids := sampling.prompt_logprob_token_ids) is not None:
            wanted["token_logprobs"] = cls(request.id, positions, token_ids, np.empty(token_ids.shape, np.float32))
        return wanted if len(request.token_ids) == request.prompt_length else {}


@dataclass(frozen=True)
class ScoredChunk:
    scores: PromptScores
    rank: int
    start: int  # the index of the chunk's first token among its rank's
    positions: range

    @property
    def rows(self) -> np.ndarray:
        """In `scores`."""
        wanted = self.scores.positions
        return np.arange(max(self.positions.start, wanted.start), min(self.positions.stop, wanted.stop)) - wanted.start

    @property
    def indices(self) -> np.ndarray:
        """Of the same tokens, among the rank's."""
        return self.rows + self.scores.positions.start - self.positions.start + self.start


def scoring_rounds(chunks: Sequence[ScoredChunk], deployment: Deployment, *, each: tuple) -> dict[int, np.ndarray]:
    """A program takes `max_num_seqs` tokens of each rank, so a prompt goes through it in rounds.

    Return the targets, i32[total_seqs, *each], of each round that is needed, by the index of its first token.
    """
    size = deployment.max_num_seqs
    targets = np.full((deployment.ranks, round_up(deployment.max_tokens, size), *each), -1, np.int32)
    firsts = set()
    for chunk in chunks:
        own = chunk.scores.targets[chunk.rows]
        targets[chunk.rank][_rows_of(chunk.indices, like=own)] = own
        firsts |= set((chunk.indices // size * size).tolist())
    return {first: targets[:, first : first + size].reshape(-1, *each) for first in sorted(firsts)}


def record_rounds(chunks: Sequence[ScoredChunk], rounds: Mapping[int, Any], *, max_num_seqs: int) -> dict[str, Any]:
    """Store the rounds' results, and return those of the prompts that are now complete."""
    for chunk in chunks:
        indices = chunk.indices
        rows = chunk.rows
        for first, result in rounds.items():
            here = (indices >= first) & (indices < first + max_num_seqs)
            found = chunk.rank * max_num_seqs + indices[here] - first
            for whole, part in zip(jax.tree.leaves(chunk.scores.results), jax.tree.leaves(result), strict=True):
                whole[rows[here]] = part[_rows_of(found, like=whole)]
    complete = [chunk.scores for chunk in chunks if chunk.positions.stop > chunk.scores.positions.stop]
    return {scores.request_id: scores.results for scores in complete}


def _rows_of(rows: np.ndarray, *, like: np.ndarray) -> tuple:
    """The index of these rows, cut to another array's width."""
    return rows, *map(slice, like.shape[1:])
